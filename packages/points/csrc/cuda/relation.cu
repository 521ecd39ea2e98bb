// Launches the kernels of vector attention.
#include "cuda/relation_by_channel.cuh"
#include "cuda/relation_by_slot.cuh"
#include "nearops/cuda/partial_sums.cuh"

namespace nearops::points {
namespace {

using namespace relation;

// One wave of blocks, each of which leaves one set of partial sums.
template <class A, Form kForm, class Kernel>
by_channel::Plan one_wave(Cuda& device, const Relation& p, Kernel kernel) {
  constexpr int kMostToMultiprocessor = 8;
  constexpr int kBytes = by_channel::shared_bytes<A>(kForm == Form::PerPoint);
  return {p, resident_blocks(device, kernel, by_channel::kThreads, kBytes, kMostToMultiprocessor), kBytes};
}

}  // namespace

void relation_dot(Cuda& device, const Relation& p, void* out) {
  const bool is_grouped = p.form == Form::Grouped;
  by_slot::Plan plan = by_slot::plan_of(p, is_grouped ? p.groups : ceil_div(p.groups, kGroups));
  if (is_grouped) plan.lanes = 1;
  with_accumulator(p.dtype, [&]<class A>() {
    launch(device, "relation_dot/general",
           is_grouped ? by_slot::grouped_dot_kernel<A> : by_slot::dense_dot_kernel<A>, plan.grid(p), p, plan,
           static_cast<A*>(out));
  });
}

void relation_sum(Cuda& device, const Relation& p, void* out) {
  with_form(p, [&]<class A, Form kForm>() {
    if constexpr (kForm == Form::Moments) {
      const auto kernel = by_channel::moments_kernel<A>;
      const by_channel::Plan plan = one_wave<A, kForm>(device, p, kernel);
      double* const partials = device.scratch<double>(plan.parts * 2 * p.channels);
      launch(device, "relation_moments/general", kernel, plan.grid(), p, plan, partials);
      sum_partials(device, partials, plan.parts, 2 * int64_t(p.channels), static_cast<double*>(out));
    } else {
      const auto kernel = by_channel::sum_kernel<A, kForm == Form::PerPoint>;
      const by_channel::Plan plan = one_wave<A, kForm>(device, p, kernel);
      launch(device, "relation_sum/general", kernel, plan.grid(), p, plan, static_cast<A*>(out));
    }
  });
}

void relation_backward(Cuda& device, const Relation& p, const RelationGrads& g) {
  if (g.weights) relation_dot(device, p, g.weights);
  with_form(p, [&]<class A, Form kForm>() {
    if (g.position) {
      const by_slot::Plan plan = by_slot::plan_of(p, 1);
      launch(device, "relation_position_grads/general", by_slot::position_grads_kernel<A, kForm>,
             plan.grid(p), p, plan, static_cast<A*>(g.position));
    }
    const auto kernel = by_channel::grads_kernel<A, kForm>;
    const by_channel::Plan plan = one_wave<A, kForm>(device, p, kernel);
    const int64_t sums = int64_t(RelationGrads::rows_of(p)) * p.channels;
    A* const partials = device.scratch<A>(plan.parts * sums);
    launch(device, "relation_grads/general", kernel, plan.grid(), p, g, plan, partials);
    sum_partials(device, partials, plan.parts, sums, static_cast<A*>(g.sums));
  });
}

}  // namespace nearops::points
