// The rows of others that a block keeps in shared memory, and where they come from.
#pragma once

#include "nearops/window/sm80/byte_map.cuh"

namespace nearops::cuda::sm80 {

// Each pixel of the ring gets the channels of both maps. Its spare bytes get a query's `terms`, or else its
// `lse` and `delta`, if keys are the owners and there are any.
struct Source {
  const ByteMap &first, &second, *terms, *lse, *delta, *key_mask;
  ImageId image;
  bool is_padding;  // the whole frame
};

// Copies the block's halo into the ring, kSide rows at a time. A thread always takes the same chunk of a
// pixel.
template <int HeadDim, Owner kOwner, bool kParks>
class Ring {
 public:
  static constexpr int kPixelBytes = pixel_bytes(HeadDim);
  static constexpr int kChunks = pixel_chunks(HeadDim);

  static_assert(32 % kChunks == 0, "whole pixels must fit a warp, which is the smallest block");

  // Of the halo, what is not in `keys_y` by `keys_x` becomes zeros.
  NEAROPS_D Ring(const Plan<kOwner>& plan, const Source& source, Span halo_y, Span halo_x, int keys_y,
                 int keys_x)
      : plan_(&plan),
        rows_(halo_y),
        real_end_(kOwner == Owner::Key ? halo_y.end : min(halo_y.end, keys_y)),
        halo_x_(halo_x) {
    const bool second = threadIdx.x % kChunks >= kChunks / 2;
    const int offset = threadIdx.x % (kChunks / 2) * 16;
    const auto either = [&](auto get) { return second ? get(source.second) : get(source.first); };
    from_ = either([&](const ByteMap& map) { return source.image.origin(map); }) + offset;
    row_stride_ = either([](const ByteMap& map) { return map.stride[0]; });
    column_stride_ = either([](const ByteMap& map) { return map.stride[1]; });
    real_columns_ = offset >= either([](const ByteMap& map) { return map.bytes; }) ? 0
                    : kOwner == Owner::Key                                         ? ~0u
                                                                                   : keys_x;
    if constexpr (kParks) {
      if (real_columns_ == 0) from_ = nullptr;
      real_columns_ = kOwner == Owner::Key ? ~0u : keys_x;
      if (threadIdx.x < kChunks) *parked() = {from_, row_stride_, column_stride_};
      if (threadIdx.x == 0) *parked_bounds() = {rows_.end, real_end_, halo_x_.begin, halo_x_.end};
    }
    terms_ = source.terms;
    lse_ = source.lse;
    if (terms_) term_ = source.image.origin(*terms_);
    if (lse_) term_ = source.image.origin(*lse_) + (threadIdx.x % 2 ? source.delta->data - lse_->data : 0);
  }

  // The rows replace those that the block's first warps have left.
  NEAROPS_D void fetch() {
    if (rows_.size() <= 0) return;
    const unsigned thread = kParks ? fresh_thread_id() : threadIdx.x;
    const unsigned real_rows = kParks && !from_ ? 0 : bits_of<kSide>({0, real_end_}, rows_.begin);
    const uint32_t rows = shared_address(shared_memory<char>()) + slot_ * plan_->row_bytes;
#pragma unroll 1
    for (int column = thread / kChunks; column < halo_x_.size(); column += blockDim.x / kChunks) {
      const int x = halo_x_.begin + column;
      const uint32_t to = rows + column * kPixelBytes + thread % kChunks * 16;
      const char* from = step_from(step_from(from_, rows_.begin, row_stride_), x, column_stride_);
      const unsigned real = opaque(unsigned(x) < real_columns_ ? real_rows : 0);
#pragma unroll
      for (int i = 0; i < kSide; ++i, from += row_stride_)
        copy_async<16>(to + i * plan_->row_bytes, from, real >> i & 1);
    }
    if (terms_) fetch_terms<kSpareBytes, 1>(*terms_, rows);
    if (lse_) fetch_terms<sizeof(float), 2>(*lse_, rows);
    rows_.begin += kSide;
    slot_ = slot_ + kSide == plan_->ring_rows ? 0 : slot_ + kSide;
  }

  // A barrier must have come since the constructor.
  NEAROPS_D void unpark() {
    const Parked found = *parked();
    from_ = found.from;
    row_stride_ = found.row_stride;
    column_stride_ = found.column_stride;
    const int4 bounds = *parked_bounds();
    rows_.end = bounds.x;
    real_end_ = bounds.y;
    halo_x_ = {bounds.z, bounds.w};
  }

 private:
  // Where a thread's chunk is; null if it is past the last channel. See Keeping::Parked.
  struct alignas(kParkedBytes) Parked {
    const char* from;
    unsigned row_stride, column_stride;
  };
  NEAROPS_D Parked* parked() const {
    return shared_memory<Parked>(plan_->parked_offset) + fresh_thread_id() % kChunks;
  }
  NEAROPS_D int4* parked_bounds() const { return shared_memory<int4>(plan_->parked_offset) + kChunks; }

  // `Parts` threads copy `Bytes` each for a pixel.
  template <int Bytes, int Parts>
  NEAROPS_D void fetch_terms(const ByteMap& map, uint32_t rows) const {
    const int i = threadIdx.x / Parts % kSide;
    const char* from = step_from(term_, rows_.begin + i, map.stride[0]);
    const uint32_t to = rows + i * plan_->row_bytes + 4 * HeadDim + threadIdx.x % Parts * Bytes;
#pragma unroll 1
    for (int column = threadIdx.x / (Parts * kSide); column < halo_x_.size() && i < rows_.size();
         column += blockDim.x / (Parts * kSide)) {
      copy_async<Bytes>(to + column * kPixelBytes, step_from(from, halo_x_.begin + column, map.stride[1]));
    }
  }

  const Plan<kOwner>* plan_;
  Span rows_;  // still to come
  int real_end_;
  int slot_ = 0;
  Span halo_x_;
  const char *from_, *term_;
  const ByteMap *terms_, *lse_;
  unsigned row_stride_, column_stride_;
  unsigned real_columns_;
};

// The same for the Full variant, whose halo may wrap around, be folded, or have keys that are masked.
template <int HeadDim, Owner kOwner>
class FullRing {
 public:
  static constexpr int kPixelBytes = pixel_bytes(HeadDim);
  static constexpr int kChunks = pixel_chunks(HeadDim);

  static_assert(kChunks >= kSide, "each row's terms have a thread among those of their column");

  // What is outside `real_down` or `real_across` becomes zeros. On a folded line, the first counts tokens.
  NEAROPS_D FullRing(const Plan<kOwner>& plan, const Source& source, Span halo_y, Span halo_x, Span real_down,
                     Span real_across)
      : plan_(&plan),
        rows_(halo_y),
        halo_x_(halo_x),
        real_down_(source.is_padding ? Span{} : real_down),
        real_across_(real_across),
        residue_down_(plan.fold_bits ? source.image.residue_x : source.image.residue_y),
        residue_across_(plan.fold_bits ? 0 : source.image.residue_x),
        terms_(source.terms),
        key_mask_(source.key_mask) {
    const bool second = threadIdx.x % kChunks >= kChunks / 2;
    const int offset = threadIdx.x % (kChunks / 2) * 16;
    const auto either = [&](auto get) { return second ? get(source.second) : get(source.first); };
    from_ = either([&](const ByteMap& map) { return source.image.corner(map); }) + offset;
    down_stride_ = either([](const ByteMap& map) { return map.residue_stride[0]; });
    across_stride_ = either([](const ByteMap& map) { return map.residue_stride[1]; });
    has_channels_ = offset < either([](const ByteMap& map) { return map.bytes; });
    if (terms_) per_pixel_ = source.image.corner(*terms_);
    if (key_mask_) per_pixel_ = source.image.corner(*key_mask_);  // whose heads are 0 bytes apart
  }

  // Under a key mask, the first spare byte of a column's first pixel gets a bit for each row that is left
  // out.
  NEAROPS_D void fetch() {
    if (rows_.size() <= 0) return;
    const unsigned chunk = threadIdx.x % kChunks;
#pragma unroll 1
    for (int column = threadIdx.x / kChunks; column < halo_x_.size(); column += blockDim.x / kChunks) {
      const int x = halo_x_.begin + column;
      const int top = plan_->fold_bits ? x * kSide : rows_.begin;
      const int across = plan_->across(x, residue_across_);
      const auto down = [&](int i) { return plan_->down(top + i, residue_down_); };
      const auto per_pixel = [&](const ByteMap& map, int i) {
        return step_from(step_from(per_pixel_, across, map.residue_stride[1]), down(i),
                         map.residue_stride[0]);
      };
      const int pixel = slot_ * plan_->row_bytes + column * kPixelBytes;
      const uint32_t to = shared_address(shared_memory<char>(pixel));
      unsigned real = real_across_.contains(x) ? bits_of<kSide>(real_down_, top) : 0;
      if (key_mask_ && plan_->has_key_mask) {
        unsigned left_out = 0;
#pragma unroll
        for (int i = 0; i < kSide; ++i) {
          const char kept = real >> i & 1 ? __ldg(per_pixel(*key_mask_, i)) : 1;
          left_out |= !kept << i;
        }
        if (chunk == 0) *shared_memory<uint8_t>(pixel + 4 * HeadDim) = uint8_t(left_out);
        real &= ~left_out;
      }
      if (terms_ && chunk < kSide) {
        copy_async<kSpareBytes>(to + chunk * plan_->row_bytes + 4 * HeadDim, per_pixel(*terms_, chunk),
                                real >> chunk & 1);
      }
      real = opaque(has_channels_ ? real : 0);
      const char* from = step_from(from_, across, across_stride_);
#pragma unroll
      for (int i = 0; i < kSide; ++i)
        copy_async<16>(to + i * plan_->row_bytes + 16 * chunk, step_from(from, down(i), down_stride_),
                       real >> i & 1);
    }
    rows_.begin += kSide;
    slot_ = slot_ + kSide == plan_->ring_rows ? 0 : slot_ + kSide;
  }

 private:
  const Plan<kOwner>* plan_;
  Span rows_;  // still to come
  int slot_ = 0;
  Span halo_x_, real_down_, real_across_;
  int residue_down_, residue_across_;
  const ByteMap *terms_, *key_mask_;
  const char *from_, *per_pixel_;
  int down_stride_, across_stride_;
  bool has_channels_;
};

}  // namespace nearops::cuda::sm80
