// The gradients of the extra tokens. A block is one warp, which owns 16 tokens and takes a share of all the
// queries that see them, in runs of 16 along x. The shares' sums are added up afterwards.
#pragma once

#include "nearops/window/extra_sums.cuh"
#include "nearops/window/sm80/backward.cuh"

namespace nearops::cuda::sm80 {

template <class T, int HeadDim>
__global__ void extra_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                                   const __grid_constant__ ExtraSums sums) {
  using Patch = TokenPatch<HeadDim>;
  const ExtraSums::Owners owners = sums.owners(blockIdx.x);
  const int token = owners.first_token + kSide * owner_column() + owner_row();
  const auto own_tokens = [&](const ByteMap& map) {
    const int stride = map.residue_stride[1];
    char* first = step_from(ImageId{.batch = owners.batch, .head = owners.head}.corner(map), token, stride);
    return OwnerRows{{first, first + stride},
                     {token < p.extra_tokens ? map.bytes : 0, token + 1 < p.extra_tokens ? map.bytes : 0}};
  };
  WarpKeys<T, HeadDim> keys;
  keys.key.request(own_tokens(p.extra_key));
  keys.value.request(own_tokens(p.extra_value));

  // Past the end of a row, a normaliser of 0 stands in for a mask.
  const auto request = [&](int64_t run, Patch patch) {
    if (run < sums.runs) {
      const ExtraSums::Run queries = sums.run(owners, run);
      const ImageId image{.batch = queries.frame, .head = queries.head};
      patch.request(p.query, g.out, image, queries.y, queries.x.begin, queries.x.size());
      const char* row = step_from(image.corner(g.terms), queries.y, g.terms.residue_stride[0]);
      if (lane_id() < kPatchTokens) {
        copy_async<kSpareBytes>(shared_address(patch.spare(lane_id())),
                                step_from(row, queries.x.begin + lane_id(), g.terms.residue_stride[1]),
                                lane_id() < queries.x.size());
      }
    }
    end_copy_group();
  };

  Patch patch{0};
  Patch next{Patch::kBytes};
  request(owners.share, patch);
  keys.key.arrange();
  keys.value.arrange();
#pragma unroll 1
  for (int64_t run = owners.share; run < sums.runs; run += sums.shares) {
    request(run + sums.shares, next);
    wait_for_copy_groups<1>();
    __syncthreads();
    keys.add(keys.key.times(patch.for_dots()), keys.value.times(patch.for_dots() + patch.kSecond),
             p.scale_base2, {.bits = ~0u}, patch.for_sums(),
             [&](int row) { return *reinterpret_cast<const Terms*>(patch.spare(Patch::token(row))); });
    __syncthreads();
    next.offset = patch.offset;
    patch.offset = Patch::kBytes - patch.offset;
  }

#pragma unroll
  for (int o = 0; o < 2; ++o) {
    const auto partials = sums.partials_of<float>(owners, token + o);
#pragma unroll
    for (int i = 0; i < HeadDim / 4; ++i) {
      const int chunk = i / 2;
      const int element = 2 * o + i % 2;
      partials.store(8 * chunk + 2 * patch_column() + i % 2, p.scale * keys.grad_key.tile[chunk][element],
                     keys.grad_value.tile[chunk][element]);
    }
  }
}

}  // namespace nearops::cuda::sm80
