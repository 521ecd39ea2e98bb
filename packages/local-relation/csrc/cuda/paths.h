// The CUDA paths. A tuned one returns false, having done nothing, for a problem that it cannot take.
#pragma once

#include "problems.h"

namespace nearops::local_relation {

// One key channel and up to 16 value channels to a group: the paper's layer.
namespace narrow {
bool forward(Cuda&, const Relation&);
bool backward(Cuda&, const Relation&, const RelationGrads&);
}  // namespace narrow

// Any dtype and size.
namespace general {
void forward(Cuda&, const Relation&);
void backward(Cuda&, const Relation&, const RelationGrads&);
}  // namespace general

}  // namespace nearops::local_relation
