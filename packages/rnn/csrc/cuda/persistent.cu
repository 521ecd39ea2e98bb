// A whole sequence in one kernel, on the tensor cores. See recurrent_tile.cuh.
#include "cuda/in_warps.h"
#include "cuda/recurrent_tile.cuh"
#include "cuda/seat.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::rnn::persistent {
namespace {

// The blocks form `groups`, each with all the units, which take turns at tiles of `rows` rows.
struct Plan {
  int blocks_per_group, groups, rows;

  Plan(Cuda& device, const Sequence& p) : blocks_per_group(int(ceil_div(p.units, kUnits))) {
    const int most = gpu(device).multiprocessors / blocks_per_group;
    rows = p.batch <= 8 * most ? 8 : kMostRows;
    groups = int(lesser(ceil_div(p.batch, rows), most));
  }
};

template <class T, int Gates>
NEAROPS_D Seat<T, Gates> seat_in_tile(const Sequence& p, const Plan& plan, int first_row) {
  return {p, int(blockIdx.x % plan.blocks_per_group * kUnits + threadIdx.x % kUnits), first_row,
          int(threadIdx.x / kUnits), plan.rows};
}

// With kCluster, each group is a cluster and has a single tile of rows.
template <class T, int Gates, int Chunks, bool kCluster>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Sequence p, Plan plan, const T* weight) {
  const int units = int(p.units), steps = int(p.steps);
  const RecurrentTile<T, Gates, Chunks> tile(weight, units, blockIdx.x % plan.blocks_per_group * kUnits,
                                             p.units * p.units, p.units);
  Inbox<T>& inbox = *shared_memory<Inbox<T>>();
  if constexpr (kCluster) inbox.open();
  T* const h = static_cast<T*>(p.h);
  for (int first = blockIdx.x / plan.blocks_per_group * plan.rows; first < p.batch;
       first += plan.groups * plan.rows) {
    const auto seat = seat_in_tile<T, Gates>(p, plan, first);
    CellOutput<float> state = seat.read_state(p.first_h, p.first_c);
    uint4 operands[2][Chunks];
    fetch_present(operands, tile.pieces(static_cast<const T*>(p.first_h) + first * units, units, seat.rows));
    auto given = seat.given(0, nullptr);
    for (int step = 0;; ++step) {
      const int time = seat.time(step);
      const float4 product = tile.times_state(operands, seat.rows);
      const float hidden[4] = {product.x, product.y, product.z, product.w};
      state = seat.forward(given, hidden, state);
      if constexpr (kCluster) {
        inbox.send(step, plan.blocks_per_group, seat.unit, state.h, seat.real && step + 1 < steps);
      } else {
        publish(h + seat.in_state(time), state.h, seat.real);
      }

      given = seat.given(step + 1, nullptr);
      seat.prefetch(p.input, step + 4);
      if (kCluster) seat.write(h, seat.in_state(time), state.h);
      if (!kCluster && seat.real && step + 2 < steps) prefetch_to_l2(h + seat.in_state(seat.time(step + 2)));
      seat.write(p.c, seat.in_state(time), state.c);
      seat.write_gates(p.hidden, time, hidden);
      if (step + 1 == steps) break;
      if constexpr (kCluster) {
        fetch_present(operands, tile.pieces(inbox.receive(step, seat.rows * units), inbox.kPitch, seat.rows));
      } else {
        fetch_published(operands,
                        tile.pieces(h + (int64_t(time) * seat.state_step + first * units), units, seat.rows));
      }
    }
  }
  if constexpr (kCluster) sync_cluster();
}

template <class T, int Gates, int Chunks>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g, Plan plan,
                    const T* weight) {
  const RecurrentTile<T, Gates, Chunks> tile(
      weight, int(p.units), blockIdx.x % plan.blocks_per_group * kUnits, p.units, Gates * p.units);
  T* const grad_hidden = static_cast<T*>(g.hidden);
  for (int first = blockIdx.x / plan.blocks_per_group * plan.rows; first < p.batch;
       first += plan.groups * plan.rows) {
    const auto seat = seat_in_tile<T, Gates>(p, plan, first);
    CellOutput<float> carry = seat.read_state(g.carried_h, g.carried_c);
    auto given = seat.given(p.steps - 1, &g);
    for (int step = p.steps - 1;; --step) {
      const int time = seat.time(step);
      const CellInput<Gates, float> grads = seat.backward(given, carry);
#pragma unroll
      for (int k = 0; k < Gates; ++k)
        publish(grad_hidden + seat.in_gates(time, k), grads.hidden[k], seat.real);
      if (Gates == 3) seat.write_gates(g.input, time, grads.input);
      seat.prefetch(grad_hidden, step - 2), seat.prefetch(p.input, step - 4),
          seat.prefetch(p.hidden, step - 4);
      if (step == 0) break;

      const bool cut = given.reset | given.idle;
      given = seat.given(step - 1, &g);
      const float recurrent = tile.times_gate_grads(
          grad_hidden + (int64_t(time) * seat.gates_step + first * Gates * int(p.units)), seat.rows);
      carry.h += cut ? 0 : recurrent;
    }
    seat.write(g.carried_h, seat.in_state(0), carry.h);
    seat.write(g.carried_c, seat.in_state(0), carry.c);
  }
}

int chunks_of(const Sequence& p) { return int(ceil_div(p.units * bytes_of(p.dtype), kWarps * kChunkBytes)); }

// Calls f.operator()<T, Gates, Chunks>(plan, grid).
template <class F>
void with_tile(Cuda& device, const Sequence& p, F f) {
  const Plan plan(device, p);
  const Grid grid{.blocks = plan.groups * plan.blocks_per_group, .threads = kThreads, .cooperative = true};
  with_float_or_half(p.dtype, [&]<class T>() {
    with_ceiling<1, 2, 3, kMostChunks>(chunks_of(p), [&](auto chunks) {
      p.is_lstm() ? f.template operator()<T, 4, chunks>(plan, grid)
                  : f.template operator()<T, 3, chunks>(plan, grid);
    });
  });
}

}  // namespace

bool fits(Cuda& device, const Sequence& p) {
  constexpr int kMostTurns = 4;  // beyond that, a matrix product per step is quicker
  if (in_warps::fits(device, p)) return true;
  if (!may_run_tuned(device) || !(is_half(p.dtype) || (p.dtype == DType::Float32 && p.allow_tf32)))
    return false;
  if (p.units * bytes_of(p.dtype) % 16 != 0 || p.units > 1024 || p.steps >> 30 || chunks_of(p) > kMostChunks)
    return false;
  const Plan plan(device, p);
  return p.batch <= int64_t(kMostTurns) * plan.groups * plan.rows;
}

void forward(Cuda& device, const Sequence& p, const void* weight) {
  if (in_warps::fits(device, p)) return in_warps::forward(device, p, weight);
  with_tile(device, p, [&]<class T, int Gates, int Chunks>(Plan plan, const Grid& grid) {
    if constexpr (Chunks * kWarps * kChunkBytes <= kMostInCluster * kUnits * sizeof(T)) {
      const auto kernel = forward_kernel<T, Gates, Chunks, true>;
      // Far more shared memory than the Inbox needs, so that no two blocks share a multiprocessor.
      const Grid clusters{.blocks = grid.blocks,
                          .threads = kThreads,
                          .shared_bytes = gpu(device).shared_bytes / 2,
                          .cluster = plan.blocks_per_group};
      if (clusters.cluster > 1 && p.batch <= plan.groups * plan.rows &&
          resident_clusters(device, kernel, clusters) >= plan.groups) {
        return launch(device, "sequence_in_clusters/persistent", kernel, clusters, p, plan,
                      static_cast<const T*>(weight));
      }
    }
    fill_bytes(device, p.h, kUnwritten & 0xff, p.steps * p.batch * p.units * bytes_of(p.dtype));
    launch(device, "sequence/persistent", forward_kernel<T, Gates, Chunks, false>, grid, p, plan,
           static_cast<const T*>(weight));
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const void* weight) {
  if (in_warps::fits(device, p)) return in_warps::backward(device, p, g, weight);
  fill_bytes(device, g.hidden, kUnwritten & 0xff, p.steps * p.batch * p.gates * p.units * bytes_of(p.dtype));
  with_tile(device, p, [&]<class T, int Gates, int Chunks>(const Plan& plan, const Grid& grid) {
    launch(device, "sequence_grads/persistent", backward_kernel<T, Gates, Chunks>, grid, p, g, plan,
           static_cast<const T*>(weight));
  });
}

}  // namespace nearops::rnn::persistent
