// How every CUDA path shares out the gradients of the extra tokens. All the queries of a key batch see them,
// so these are cut into runs along x, and the runs into shares. A worker owns a few tokens, and sums over one
// share.
#pragma once

#include "nearops/cuda/partial_sums.cuh"
#include "nearops/window/problem.h"

namespace nearops::cuda {

struct ExtraSums {
  // A worker's tokens.
  struct Owners {
    int share, batch, head, first_token;
  };
  struct Run {
    int frame, head, y;
    Span x;
  };
  struct Options {
    int tokens_per_worker, run_length;
    int64_t enough_workers;  // to fill the GPU
  };

  Options options;
  int tokens, width, frames;  // the last, of queries to a key batch
  Divisor batches, heads, token_tiles, head_ratio, runs_per_row, rows;
  int64_t runs;
  int shares;
  Map key_partials, value_partials;  // with a batch for each share and key batch; absent if not wanted

  ExtraSums(Cuda& device, const WindowAttention& p, const WindowAttentionGrads& g, Options options)
      : options(options),
        tokens(p.extra_tokens()),
        width(p.window.x.queries),
        frames(p.window.batch_ratio.value * p.window.z.queries),
        batches(p.extra_key.size[kBatch]),
        heads(p.extra_key.size[kHead]),
        token_tiles(ceil_div(tokens, options.tokens_per_worker)),
        head_ratio(p.head_ratio),
        runs_per_row(ceil_div(width, options.run_length)),
        rows(p.window.y.queries),
        runs(int64_t(frames) * head_ratio.value * rows.value * runs_per_row.value),
        shares(1) {
    shares = int(clamp(options.enough_workers / workers(), 1, runs));
    require((runs | workers()) >> 31 == 0, "too many queries or extra tokens for their gradients");
    const auto partials = [&](Map map) {
      map.size[kBatch] *= shares;
      return map ? device.scratch_like(map, accumulator(map.dtype)) : Map{};
    };
    key_partials = partials(g.extra_key);
    value_partials = partials(g.extra_value);
  }

  NEAROPS_HD int64_t workers() const {
    return int64_t(shares) * batches.value * heads.value * token_tiles.value;
  }

  NEAROPS_D Owners owners(int worker) const {
    const int first_token = pop_coordinate(worker, token_tiles) * options.tokens_per_worker;
    const int head = pop_coordinate(worker, heads);
    const int batch = pop_coordinate(worker, batches);
    return {.share = worker, .batch = batch, .head = head, .first_token = first_token};
  }

  // A share has every `shares`'th of these.
  NEAROPS_D Run run(const Owners& owners, int i) const {
    const int head = owners.head * head_ratio.value + pop_coordinate(i, head_ratio);
    const int x = pop_coordinate(i, runs_per_row) * options.run_length;
    const int y = pop_coordinate(i, rows);
    return {.frame = owners.batch * frames + i,
            .head = head,
            .y = y,
            .x = {x, min(x + options.run_length, width)}};
  }

  // Where a worker leaves its sums for one token. A token or a channel that is past the end is ignored.
  template <class A>
  struct Partials {
    A *key, *value;
    int key_channels, value_channels;

    NEAROPS_D void store(int channel, A grad_key, A grad_value) const {
      if (channel < key_channels) key[channel] = grad_key;
      if (channel < value_channels) value[channel] = grad_value;
    }
  };

  template <class A>
  NEAROPS_D Partials<A> partials_of(const Owners& owners, int token) const {
    const int batch = owners.share * batches.value + owners.batch;
    return {.key = key_partials.at<A>(batch, 0, token, owners.head),
            .value = value_partials.at<A>(batch, 0, token, owners.head),
            .key_channels = token < tokens ? int(key_partials.size[kChannel]) : 0,
            .value_channels = token < tokens ? int(value_partials.size[kChannel]) : 0};
  }

  // Adds the shares up, once the kernel is launched.
  template <class T>
  void finish(Cuda& device, const WindowAttentionGrads& g) const {
    if (g.extra_key)
      sum_partials(device, key_partials.at<Acc<T>>(), shares, g.extra_key.numel(), g.extra_key.at<T>());
    if (g.extra_value)
      sum_partials(device, value_partials.at<Acc<T>>(), shares, g.extra_value.numel(), g.extra_value.at<T>());
  }
};

}  // namespace nearops::cuda
