// The backward pass of fused attention on the direct engine: queries own one kernel, keys the next, and any
// extra tokens a third.
#pragma once

#include "nearops/window/direct/forward.cuh"
#include "nearops/window/extra_sums.cuh"

namespace nearops::cuda::direct {

using Terms = QueryTerms<BaseE>;

struct Grads {
  ByteMap out, lse, query, key, value, terms;
  float* bias_partials;
};

// Sums the logits' gradients by their offset, a frame at a time. The owners of one tile have different
// offsets, but those of two tiles may not. So the groups that share a table take turns.
class BiasSums {
 public:
  NEAROPS_D explicit BiasSums(const Tile<Owner::Query>& tile)
      : size_(tile.window.frame_bias_size()),
        tables_(blockDim.x / 32 * tile.plan.bias_tables),
        turns_((32 >> tile.plan.log_lanes) / tile.plan.bias_tables) {
    const int group = threadIdx.x >> tile.plan.log_lanes;
    own_table_ = group / turns_ * size_;
    own_turn_ = tile.group.speaks_for_owner() ? group % turns_ : -1;
  }

  NEAROPS_D void clear() const {
    for (int i = threadIdx.x; i < tables_ * size_; i += blockDim.x) shared_memory<float>()[i] = 0;
    __syncthreads();
  }

  NEAROPS_D void add(float gradient, const Key& key) const {
#pragma unroll 1
    for (int turn = 0; turn < turns_; ++turn) {
      if (key.counts && turn == own_turn_) shared_memory<float>()[own_table_ + key.bias] += gradient;
      __syncwarp();
    }
  }

  // Writes the block's sums, and clears them.
  NEAROPS_D void store(float* out) const {
    __syncthreads();
    for (int i = threadIdx.x; i < size_; i += blockDim.x) {
      float sum = 0;
      for (int table = 0; table < tables_; ++table) {
        sum += shared_memory<float>()[table * size_ + i];
        shared_memory<float>()[table * size_ + i] = 0;
      }
      out[i] = sum;
    }
    __syncthreads();
  }

 private:
  const int size_, tables_, turns_;
  int own_table_, own_turn_;
};

// Each query's Terms; then the gradients of the query and of the bias.
static __global__ void __launch_bounds__(Tuning::kThreads, Tuning::kQueryGradsBlocks)
    query_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                       const __grid_constant__ Plan plan) {
  if (!p.is_wanted()) return;
  const Tile<Owner::Query> tile(plan);
  const Owners query = tile.load(p.query);
  const Owners grad_out = tile.load(g.out);
  const float lse = tile.owns ? *tile.own<float>(p.lse) : 0;
  const float grad_lse = tile.owns && g.lse ? *tile.own<float>(g.lse) : 0;
  Terms terms{.norm = RowNorm<float>::from_lse(lse),
              .delta = grad_out.dot(tile.group, tile.load(p.out)) - grad_lse};
  if (__any_sync(kAllLanes, is_coarse(lse))) [[unlikely]] {
    OnlineSoftmax<float> softmax;
    for_each_key(
        p, tile, query, [&](const Key& key) { softmax.merge({key.logit, 1}); }, [](const Window::Frame&) {});
    terms.norm = softmax.norm();
  }
  if (tile.owns && tile.group.speaks_for_owner()) *tile.own<Terms>(g.terms) = terms;
  if (!g.query && !g.bias_partials) return;

  const BiasSums bias_sums(tile);
  if (g.bias_partials) bias_sums.clear();
  Owners grad_query;
  const auto add = [&](const Key& key) {
    const float gradient = terms.norm.weight(key.logit) * (grad_out.dot(tile.group, key.value) - terms.delta);
    grad_query.add(gradient, key.counts, key.key);
    if (g.bias_partials && key.has_offset) bias_sums.add(gradient, key);
  };
  for_each_key(p, tile, query, add, [&](const Window::Frame& frame) {
    if (g.bias_partials) bias_sums.store(g.bias_partials + int64_t(blockIdx.x) * p.bias_size + frame.bias);
  });
  grad_query.scale(p.scale);
  tile.store(grad_query, g.query);
}

// A tile's keys and values, and their gradients so far.
struct TileKeys {
  Owners key, value, grad_key, grad_value;

  NEAROPS_D void add(const Problem& p, const Grads& g, const LaneGroup& group, const Other& other,
                     float bias) {
    const Slice query = other.load(group, p.query);
    const Slice grad_out = other.load(group, g.out);
    const Terms terms = std::bit_cast<Terms>(load_or_zeros(other.in(g.terms), other.real));
    const float weight = terms.norm.weight(fmaf(key.dot(group, query), p.scale, bias));
    const float gradient = weight * (value.dot(group, grad_out) - terms.delta);
    grad_value.add(weight, other.counts, grad_out);
    grad_key.add(gradient, other.counts, query);
  }
};

static __global__ void __launch_bounds__(Tuning::kThreads, Tuning::kKeyGradsBlocks)
    key_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                     const __grid_constant__ Plan plan) {
  if (!p.is_wanted()) return;
  Tile<Owner::Key> tile(plan);
  TileKeys keys{.key = tile.load(p.key), .value = tile.load(p.value)};
  if (tile.owns && p.key_mask && !*tile.own(p.key_mask)) tile.x.reach = {};
  tile.for_each_frame([&](const Window::Frame& frame) {
    tile.for_each_other(frame, [&](const Other& other) {
      keys.add(p, g, tile.group, other, p.bias_of(other.head, frame, other));
    });
  });
  keys.grad_key.scale(p.scale);
  tile.store(keys.grad_key, g.key);
  tile.store(keys.grad_value, g.value);
}

// A lane group is one of the workers of `sums`, whose runs are single queries.
static __global__ void __launch_bounds__(Tuning::kThreads, Tuning::kKeyGradsBlocks)
    extra_grads_kernel(const __grid_constant__ Problem p, const __grid_constant__ Grads g,
                       const __grid_constant__ ExtraSums sums, int log_lanes) {
  const LaneGroup group(log_lanes);
  const int64_t worker = thread_item() >> log_lanes;
  const bool exists = worker < sums.workers();
  const ExtraSums::Owners owners = sums.owners(exists ? int(worker) : 0);
  const int token = owners.first_token + group.own();
  const auto load = [&](const ByteMap& map) {
    return Owners::load(group, map,
                        token < p.extra_tokens ? map.at(owners.batch, owners.head, 0, token) : nullptr);
  };
  TileKeys keys{.key = load(p.extra_key), .value = load(p.extra_value)};
#pragma unroll 1
  for (int64_t first = 0; first < sums.runs; first += sums.shares) {
    const bool real = first + owners.share < sums.runs;
    const ExtraSums::Run run = sums.run(owners, real ? int(first + owners.share) : 0);
    const Other query{
        .frame = run.frame, .head = run.head, .y = run.y, .x = run.x.begin, .real = real, .counts = real};
    keys.add(p, g, group, query, 0);
  }
  if (!exists) return;
#pragma unroll
  for (int i = 0; i < kOwners; ++i) {
    const auto partials = sums.partials_of<float>(owners, token ^ i);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      partials.store(group.offsets[c / 4] / sizeof(float) + c % 4, p.scale * keys.grad_key.slots[i][c],
                     keys.grad_value.slots[i][c]);
    }
  }
}

}  // namespace nearops::cuda::direct
