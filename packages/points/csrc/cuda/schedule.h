// An order of the edges in which queries that share keys are neighbours.
#pragma once

#include "problems.h"

namespace nearops::points {

// Gives the problem in such an order if that should pay, and otherwise as it is. Each query's edges stay
// together, and its offset says where they begin, but the queries do not ascend. The order differs from one
// call to the next, so it is for kernels that add atomically anyway.
Attention schedule_by_keys(Cuda&, const Attention&);

}  // namespace nearops::points
