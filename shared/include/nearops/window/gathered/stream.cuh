// Brings the frames of a sample's others into shared memory, and hands their patches to the warps.
#pragma once

#include <array>

#include "nearops/window/gathered/place.cuh"

namespace nearops::cuda::gathered {

// A warp's view of one patch in the stage.
template <int HeadDim>
struct Patch {
  static constexpr int kSecond = 2 * HeadDim;  // the byte offset of a pixel's second row of channels
  static constexpr int kSpare = 4 * HeadDim;   // and of its spare bytes

  const PatchList* list;

  // For Operand::times and for Accumulator::add.
  NEAROPS_D uint32_t for_dots() const { return matrix_row(lane_id() / 16, lane_id() / 8 % 2); }
  NEAROPS_D uint32_t for_sums() const { return matrix_row(lane_id() / 8 % 2, lane_id() / 16); }

  NEAROPS_D Mask mask() const { return {list->mask[lane_id()]}; }

  // For the lane's four others: where their spare bytes are, and their parts of a bias entry's number.
  NEAROPS_D std::array<int, kSide> spares() const {
    const int4 four = reinterpret_cast<const int4*>(list->offset)[sm80::patch_column()];
    return {kSpare + four.x, kSpare + four.y, kSpare + four.z, kSpare + four.w};
  }
  NEAROPS_D std::array<int, kSide> entries() const {
    const ushort4 four = reinterpret_cast<const ushort4*>(list->bias)[sm80::patch_column()];
    return {four.x, four.y, four.z, four.w};
  }

 private:
  NEAROPS_D uint32_t matrix_row(int half, int chunk) const {
    return shared_address(shared_memory<char>()) + 16 * chunk +
           list->offset[list_index(8 * half + lane_id() % 8)];
  }
};

template <int HeadDim, size_t N>
using Group = std::array<Patch<HeadDim>, N>;

// One frame of others, for one head.
struct Step {
  ImageId image;  // whose residues are the phase
  int z;          // on the lattice
  int bias;       // the first entry of the head's bias for this frame
  bool inside;    // or else it is padding
  int has_masked_keys;
};

// `Base` is that of the exponentials that the bias is meant for.
template <int HeadDim, Owner kOwner, class Base = Base2>
class Stream {
 public:
  static constexpr bool kOwnsQueries = kOwner == Owner::Query;
  static constexpr int kChunks = pixel_chunks(HeadDim);
  static_assert(32 % kChunks == 0, "whole pixels must fit a warp, which is the smallest block");

  const Place<HeadDim, kOwner> place;

  // The present sample.
  int batch;
  ImageId owners;

  NEAROPS_D Stream(const Window& window, const Plan<kOwner>& plan, const Source& source)
      : place(window, plan, source),
        window_(window),
        plan_(plan),
        source_(source),
        lists_(place.lists(plan)) {}

  NEAROPS_D OwnerRows own_pixels(const ByteMap& map) const { return place.own_pixels(map, owners); }

  template <class F>
  NEAROPS_D void for_each_sample(F f) {
    const int frames = kOwnsQueries ? window_.z.queries : window_.z.keys;
#pragma unroll 1
    for (int sample = place.share; sample < plan_.samples; sample += plan_.shares.value) {
      batch = sample;
      owners.head = pop_coordinate(batch, plan_.heads);
      owners.batch = batch * frames + place.owner_z * window_.z.dilation.value + place.residue_z;
      f();
    }
  }

  // Asks for the first frame, once every warp has left the stage.
  NEAROPS_D void start() const {
    __syncthreads();
    if (steps() > 0) fetch(step(0));
  }

  // The whole block calls visit(step) for each frame, once that has arrived. start() must have been called.
  template <class Visit>
  NEAROPS_D void run(Visit visit) const {
#pragma unroll 1
    for (int i = 0; i < steps(); ++i) {
      Step present = step(i);
      if (i > 0) {
        __syncthreads();
        fetch(present);
      }
      arrive(present);
      visit(present);
    }
  }

  // Calls f(patches) with an array of up to `Most`, until the warp has met all its others in this frame.
  template <int Most, class F>
  NEAROPS_D void for_each_group(const Step& step, F f) const {
    static_assert(Most <= 4, "each size is a copy of the code");
    const int patches = place.warp_frames.contains(step.z) ? place.patches : 0;
#pragma unroll 1
    for (int first = 0; first < patches; first += Most) {
      const auto take = [&](auto count) {
        Group<HeadDim, count> group;
#pragma unroll
        for (int i = 0; i < count; ++i) group[i] = {lists_ + first + i};
        f(group);
      };
      if (first + Most <= patches) {
        take(std::integral_constant<int, Most>{});
      } else if constexpr (Most > 1) {
        with_ceiling<1, 2, 3>(min(patches - first, Most - 1), [&](auto count) {
          if constexpr (count < Most) take(count);
        });
      }
    }
  }

  // The pairs that count, with the key mask.
  template <size_t N>
  NEAROPS_D std::array<Mask, N> masks(const Group<HeadDim, N>& group, const Step& step) const {
    std::array<Mask, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = group[i].mask();
    if (kOwnsQueries && step.has_masked_keys) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const std::array spares = group[i].spares();
#pragma unroll
        for (int row = 0; row < kSide; ++row)
          result[i].bits &= ~(*shared_memory<unsigned>(spares[row]) << row);
      }
    }
    return result;
  }

  // Scales the dot products, and adds the bias, if there is one. Masked ones may become anything.
  template <size_t N>
  NEAROPS_D void add_bias(Scores* scores, const Group<HeadDim, N>& group, float scale) const {
    if (!source_.has_bias) return;
    const auto row_of = [&](int o) {
      return opaque(plan_.bias_offset + int(sizeof(float)) * place.own_entry[o]);
    };
    const int of_owner[2] = {row_of(0), row_of(1)};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const std::array entries = group[i].entries();
      Scores::for_each([&](int o, int row) {
        scores[i](o, row) = fmaf(scores[i](o, row), scale, shared_memory<float>(of_owner[o])[entries[row]]);
      });
    }
  }

 private:
  // Keys meet each frame in every phase, head and batch of queries that shares them.
  NEAROPS_D int steps() const {
    const int phases = window_.y.ratio.value * window_.x.ratio.value;
    return place.block_frames.size() *
           (kOwnsQueries ? 1 : phases * source_.head_ratio.value * window_.batch_ratio.value);
  }

  NEAROPS_D Step step(int i) const {
    const Axis& axis = window_.z;
    Step step{};
    int offset;  // along z, of the key from the query's centre
    if constexpr (kOwnsQueries) {
      step.image = {.batch = batch / window_.batch_ratio, .head = owners.head / source_.head_ratio};
      step.z = place.block_frames.begin + i;
      offset = step.z - place.owner_z / axis.ratio;
    } else {
      step.image.residue_x = pop_coordinate(i, window_.x.ratio);
      step.image.residue_y = pop_coordinate(i, window_.y.ratio);
      step.image.head = owners.head * source_.head_ratio.value + pop_coordinate(i, source_.head_ratio);
      step.image.batch = batch * window_.batch_ratio.value + pop_coordinate(i, window_.batch_ratio);
      step.z = place.block_frames.begin + i;
      offset = place.owner_z - floor_div(step.z, axis.ratio);
    }
    const int frames = kOwnsQueries ? axis.keys : axis.queries;
    const Unwrap unwrap{.dilation = axis.dilation.value, .lap = unsigned(axis.wraps() ? frames : 0)};
    const int position = unwrap(step.z, place.residue_z);
    step.image.batch = step.image.batch * frames + position;
    step.bias = (axis.bias_centre + offset) * source_.bias.frame_size;
    step.inside = unsigned(position) < unsigned(frames);
    return step;
  }

  // Calls f(HaloPixel) for the pixels that are the thread's, where `Threads` share each.
  template <int Threads, class F>
  NEAROPS_D void for_each_pixel(F f) const {
    constexpr int kAtOnce = Threads > 1 ? Tuning::kPixelsAtOnce : 1;
    const HaloPixel* const table = shared_memory<HaloPixel>(plan_.pixels_offset);
    const int stride = blockDim.x / Threads;
#pragma unroll 1
    for (int first = threadIdx.x / Threads; first < place.halo_pixels; first += kAtOnce * stride) {
      HaloPixel pixels[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) pixels[i] = table[min(first + i * stride, place.halo_pixels - 1)];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i == 0 || first + i * stride < place.halo_pixels) f(pixels[i]);
      }
    }
  }

  // A thread always takes the same piece of both maps.
  template <int PieceBytes>
  NEAROPS_D void fetch_pieces(const Step& step) const {
    constexpr int kLanes = 2 * HeadDim / PieceBytes;
    const int byte = threadIdx.x % kLanes * PieceBytes;
    const uint32_t stage = shared_address(shared_memory<char>());
    const ByteMap* const maps[2] = {&source_.first, &source_.second};
    const char* frame[2];
    unsigned real_below[2];  // all else becomes zeros
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      frame[i] = opaque(step.image.origin(*maps[i]) + byte);
      real_below[i] = opaque(step.inside && byte < maps[i]->bytes ? HaloPixel::kOutside : 0);
    }
    for_each_pixel<kLanes>([&](const HaloPixel pixel) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy_async<PieceBytes>(stage + byte + pixel.in_stage + i * Patch<HeadDim>::kSecond,
                               frame[i] + pixel.in_map[i], pixel.in_map[i] < real_below[i]);
      }
    });
  }

  NEAROPS_D void fetch(const Step& step) const {
    if (place.is_in_halves(source_.first) || place.is_in_halves(source_.second)) {
      fetch_pieces<kChunkBytes / 2>(step);
    } else {
      fetch_pieces<kChunkBytes>(step);
    }
    if (!source_.terms) return;
    const uint32_t stage = shared_address(shared_memory<char>());
    const char* const terms = step.image.origin(*source_.terms);
    for_each_pixel<1>([&](const HaloPixel pixel) {
      copy_async<sm80::kSpareBytes>(stage + pixel.in_stage + Patch<HeadDim>::kSpare,
                                    terms + pixel.in_small_map);
    });
  }

  // Adds the bias and the key mask to the stage while its copies are under way, and waits for those.
  NEAROPS_D void arrive(Step& step) const {
    if (source_.has_bias) {
      source_.bias.load<Base>(plan_, kOwnsQueries ? owners.head : step.image.head, step.bias);
    }
    if (!source_.key_mask || !*source_.key_mask) {
      wait_for_copies();
      return __syncthreads();
    }

    const auto left_out = [&](const HaloPixel& pixel) -> unsigned& {
      return *shared_memory<unsigned>(pixel.in_stage + Patch<HeadDim>::kSpare);
    };
    const char* const kept = step.image.corner(*source_.key_mask);
    bool any = false;
    for_each_pixel<1>([&](const HaloPixel pixel) {
      const bool masked =
          step.inside && pixel.in_small_map != HaloPixel::kOutside && !__ldg(kept + pixel.in_small_map);
      left_out(pixel) = Mask::of_both_owners(masked).bits;
      any |= masked;
    });
    wait_for_copies();
    step.has_masked_keys = __syncthreads_or(any);
    if (!step.has_masked_keys) return;
    // Whatever such a key holds must not reach a product, as a NaN would even with a weight of 0.
    for_each_pixel<1>([&](const HaloPixel pixel) {
      if (!left_out(pixel)) return;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) shared_memory<uint4>(pixel.in_stage)[chunk] = {};
    });
    __syncthreads();
  }

  const Window& window_;
  const Plan<kOwner>& plan_;
  const Source source_;
  const PatchList* const lists_;
};

}  // namespace nearops::cuda::gathered
