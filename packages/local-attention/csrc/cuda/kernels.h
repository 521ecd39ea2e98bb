// The paths that paths.cu lists. The engines behind them are in nearops/window.
#pragma once

#include "nearops/core/paths.h"
#include "problems.h"

namespace nearops::cuda::jobs {
struct BackwardPass;
}

namespace nearops::local_attention {

struct BilinearPaths {
  Path<Cuda, Bilinear> similar, weighting, spread;
};

struct AttentionPaths {
  ForwardPath forward;
  BackwardPath backward;
};

// Half precision, on the sm90 engine: large windows, and deep heads.
namespace hopper {
AttentionPaths attention_paths();
}

// The same for any card, and in float32 too, on the streamed engine.
namespace streamed {
AttentionPaths attention_paths();
// The queries' half of a backward pass in half precision, which the sm90 engine borrows.
void query_half(Cuda&, const WindowAttention&, const WindowAttentionGrads&, const cuda::jobs::BackwardPass&);
}  // namespace streamed

// Half precision, on the gathered engine: small windows with any option.
namespace gathered {
Path<Cuda, Bilinear> similar_path();
AttentionPaths attention_paths();
AttentionPaths unaligned_attention_paths();  // the same, only for rows that tensor_core would repack
}  // namespace gathered

// Half precision, on the sm80 engine.
namespace tensor_core {
BilinearPaths plain_paths();
BilinearPaths full_paths();
AttentionPaths full_attention_paths();
}  // namespace tensor_core

// Float32, or float32 copies, on the simt engine: windows that slide over images.
namespace tiled {
BilinearPaths paths();
}

// The same on the direct engine: any window.
namespace direct {
BilinearPaths paths();
AttentionPaths attention_paths();
// For maps that need no packing. They do nothing unless a flag on the device is set. `room` is scratch
// memory, of 16 bytes to a query.
void attention_if(Cuda&, const WindowAttention&, const int* flag);
void attention_backward_if(Cuda&, const WindowAttention&, const WindowAttentionGrads&, const int* flag,
                           void* room);
}  // namespace direct

// Any dtype and size.
namespace general {
BilinearPaths paths();
AttentionPaths attention_paths();
}  // namespace general

}  // namespace nearops::local_attention
