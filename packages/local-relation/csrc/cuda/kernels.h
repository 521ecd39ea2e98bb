// The launchers that paths.cu lists.
#pragma once

#include "problems.h"

namespace nearops::local_relation {

// One key channel and a few value channels to a group: the paper's layer.
namespace narrow {
bool accepts_forward(const Card&, const Relation&);
bool accepts_backward(const Card&, const Relation&, const RelationGrads&);
void forward(Cuda&, const Relation&);
void backward(Cuda&, const Relation&, const RelationGrads&);
}  // namespace narrow

// Any number of channels, in float32 and half precision.
namespace wide {
bool accepts_forward(const Card&, const Relation&);
bool accepts_backward(const Card&, const Relation&, const RelationGrads&);
void forward(Cuda&, const Relation&);
void backward(Cuda&, const Relation&, const RelationGrads&);
}  // namespace wide

// Any dtype and size.
namespace general {
void forward(Cuda&, const Relation&);
void backward(Cuda&, const Relation&, const RelationGrads&);
}  // namespace general

}  // namespace nearops::local_relation
