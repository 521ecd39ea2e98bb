// See padding.h.
#include "cuda/padding.h"

#include "nearops/cuda/copies.cuh"

namespace nearops::points {

Padding::Padding(Cuda& device, Graph& graph)
    : device_(device), graph_(graph), given_head_dim_(graph.head_dim) {
  graph.head_dim = round_up(graph.head_dim, kPacketBytes / bytes_of(graph.dtype));
}

bool Padding::serves(const void* rows) const {
  return !rows || (graph_.head_dim == given_head_dim_ && uintptr_t(rows) % kPacketBytes == 0);
}

View<3> Padding::view_of(const void* rows, int64_t count, int head_dim) const {
  return View<3>{.size = {1, count * graph_.heads, head_dim}}.dense(const_cast<void*>(rows), graph_.dtype);
}

View<3> Padding::new_copy(int64_t count) {
  return device_.scratch_like(view_of(nullptr, count, graph_.head_dim), graph_.dtype);
}

void* Padding::read(const void* rows, int64_t count) {
  if (serves(rows)) return const_cast<void*>(rows);
  before_.push_back({new_copy(count), view_of(rows, count, given_head_dim_)});
  return before_.back().to.data;
}

void Padding::write(void*& rows, int64_t count) {
  if (serves(rows)) return;
  const View<3> padded = new_copy(count);
  before_.push_back({padded, {}});
  after_.push_back({view_of(rows, count, given_head_dim_), padded});
  rows = padded.data;
}

void Padding::copy(const std::vector<Copy>& copies) {
  with_accumulator(graph_.dtype, [&]<class A>() { cuda::launch_copies<A>(device_, copies); });
}

}  // namespace nearops::points
