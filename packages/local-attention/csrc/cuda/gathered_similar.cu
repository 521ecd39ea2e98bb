// similar in half precision on the gathered engine, for small windows on lines and images.
#include "cuda/tensor_core.cuh"
#include "nearops/window/gathered/planner.h"
#include "nearops/window/gathered/stream.cuh"

namespace nearops::local_attention::gathered {
namespace {

using namespace cuda;
using namespace cuda::gathered;
using sm80::Operand;
using tensor_core::half_head_dim;
using tensor_core::Job;

constexpr int registers(int head_dim) { return head_dim > 32 ? 128 : head_dim > 16 ? 96 : 80; }

// A warp gathers its scores in shared memory. Their rows are as long as those of a bias, so that one list
// numbers both.
NEAROPS_HD int staged_per_owner(const Window& window) { return window.y.size * window.x.bias_size; }

template <class T, int HeadDim>
__global__ void NEAROPS_MAX_REGISTERS(registers(HeadDim))
    similar_kernel(const __grid_constant__ Job p, const __grid_constant__ Plan<Owner::Query> plan,
                   Divisor tap_columns) {
  Stream<HeadDim, Owner::Query, BaseE> keys(
      p.window, plan, Source{p.others.first, p.others.second, nullptr, nullptr, p.bias, p.head_ratio});
  const int per_owner = staged_per_owner(p.window);
  T* const staged = shared_memory<T>(plan.warps_offset) + uniform_warp_id() * kPatchPixels * per_owner;
  T* const upper = staged + (sm80::owner_row() * kSide + sm80::owner_column()) * per_owner;
  T* const own[2] = {upper - keys.place.first_tap[0], upper + kSide * per_owner - keys.place.first_tap[1]};
  tensor_core::fill_staged(staged, per_owner, p);  // every sample leaves out the same taps

  keys.for_each_sample([&] {
    Operand<T, HeadDim> first, second;
    first.request(keys.own_pixels(p.owners.first));
    second.request(keys.own_pixels(p.owners.second));
    keys.start();
    first.arrange();
    second.arrange();
    keys.run([&](const Step& step) {
      keys.template for_each_group<2>(step, [&]<size_t N>(const Group<HeadDim, N>& group) {
        Scores scores[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const uint32_t for_dots = group[i].for_dots();
          scores[i] = second.times(for_dots + Patch<HeadDim>::kSecond, first.times(for_dots));
        }
        keys.add_bias(scores, group, p.scale);
        const float scale = p.bias.entries ? 1 : p.scale;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const std::array entries = group[i].entries();
          const Mask mask = group[i].mask();
          Scores::for_each([&](int o, int row) {
            const T score(scores[i](o, row) * scale);
            if (mask(o, row)) own[o][entries[row]] = score;
          });
        }
      });
    });
    T* const corner =
        reinterpret_cast<T*>(warp_uniform(reinterpret_cast<uintptr_t>(keys.own_pixels(p.scores).row[0])));
    tensor_core::store_staged(p, corner, {keys.place.owns(0), keys.place.owns(1)}, [&](int owner, int tap) {
      const int column = pop_coordinate(tap, tap_columns);
      return staged[owner * per_owner + tap * p.window.x.bias_size + column];
    });
  });
}

Planner<Owner::Query> planner(const Card& card, const WindowAttention& shape, int head_dim) {
  const int64_t staged = int64_t(kPatchPixels) * staged_per_owner(shape.window);
  return {card, shape,
          Demand{.head_dim = head_dim,
                 .registers = registers(head_dim),
                 .warp_bytes = 2 * staged,
                 .takes_other_tiles = false}};
}

bool accepts(const Card& card, const Bilinear& p) {
  return tensor_core::accepts<Owner::Query, kAnyOption, true>(card, p) && takes_window(p.window) &&
         can_address(p.coarse) && p.window.is_flat() && half_head_dim(p) <= kMostHeadDim &&
         planner(card, tensor_core::shape_of(p), half_head_dim(p)).can_run();
}

bool pays(const Card& card, const Bilinear& p) {
  return planner(card, tensor_core::shape_of(p), half_head_dim(p)).has_room();
}

void similar(Cuda& device, const Bilinear& p) {
  const auto plan = planner(card_of(device), tensor_core::shape_of(p), half_head_dim(p)).choose();
  Job job(p, pack(device, p.fine), pack(device, p.coarse), kAnyOption);
  if (p.window.is_line()) {  // a warp's tokens go down the columns of its tile
    job.scores.stride[0] = job.scores.residue_stride[1] * p.window.x.dilation.value;
    job.scores.stride[1] = kSide * job.scores.stride[0];
  }
  with_half(p.fine.dtype, [&]<class T>() {
    with_ceiling<sm80::kLeastHeadDim, 32, kMostHeadDim>(half_head_dim(p), [&](auto head_dim) {
      launch(device, "similar/gathered", similar_kernel<T, head_dim>, grid_of(plan), job, plan,
             Divisor(p.window.x.size));
    });
  });
}

}  // namespace

Path<Cuda, Bilinear> similar_path() { return {"gathered", accepts, pays, similar}; }

}  // namespace nearops::local_attention::gathered
