// Turns tensors into the problems of problems.h and resize.h, and allocates the results.
#include "nearops/torch/library.h"
#include "problems.h"
#include "resize.h"

namespace nearops::psa {
namespace {

using torch::Tensor;

Psa make_problem(const Tensor& map, bool distribute, int64_t mask_height, int64_t mask_width) {
  const View<4> view = map.view<4>();
  constexpr int64_t kMost = 1 << 15;
  for (const int64_t side : {view.size[2], view.size[3], mask_height, mask_width}) {
    require(side >= 0 && side < kMost, "the sides of the map and of the mask must be below ", kMost, ", got ",
            side);
  }
  return {.dtype = map.floating("input"),
          .batch = view.size[0],
          .height = int(view.size[2]),
          .width = int(view.size[3]),
          .mask_height = int(mask_height),
          .mask_width = int(mask_width),
          .distribute = distribute};
}

torch::Shape shape_with(const Psa& p, int64_t channels) { return {p.batch, channels, p.height, p.width}; }

template <bool kSoftmax>
Tensor to_matrix_op(const Tensor& input, bool distribute, int64_t mask_height, int64_t mask_width) {
  Psa p = make_problem(input, distribute, mask_height, mask_width);
  input.expect("input", shape_with(p, mask_height * mask_width), p.dtype);
  const Tensor masks = input.contiguous();
  const Tensor matrix = input.new_empty(shape_with(p, p.pixels()));
  p.masks = masks.data();
  p.matrix = matrix.data();
  if (p.matrix) torch::on_device_of(input, [&](auto& device) { to_matrix(device, p, kSoftmax); });
  return matrix;
}

Tensor softmax_backward_op(const Tensor& grad, const Tensor& out, bool distribute, int64_t mask_height,
                           int64_t mask_width) {
  Psa p = make_problem(grad, distribute, mask_height, mask_width);
  grad.expect("grad", shape_with(p, p.pixels()), p.dtype);
  out.expect("out", grad.shape(), p.dtype);
  const Tensor matrix = grad.contiguous();
  const Tensor weights = out.contiguous();
  const Tensor masks = grad.new_empty(shape_with(p, mask_height * mask_width));
  p.masks = masks.data();
  p.matrix = matrix.data();
  p.weights = weights.data();
  if (p.masks) torch::on_device_of(grad, [&](auto& device) { to_masks(device, p); });
  return masks;
}

Tensor to_masks_op(const Tensor& grad, bool distribute, int64_t mask_height, int64_t mask_width) {
  return softmax_backward_op(grad, Tensor(), distribute, mask_height, mask_width);
}

// Without an input, it is the backward pass.
void run_beside(const Tensor& input, const Tensor& small, const Tensor& both) {
  for (const Tensor* map : {&small, &both}) {
    require(map->size(2) > 0 && map->size(3) > 0 && map->size(2) * map->size(3) >> 31 == 0,
            "a map must have from 1 to 2^31 - 1 pixels");
  }
  const Beside p{.input = input.data(),
                 .small = small.data(),
                 .both = both.data(),
                 .dtype = both.floating("the map"),
                 .batch = small.size(0),
                 .channels = small.size(1),
                 .small_height = int(small.size(2)),
                 .small_width = int(small.size(3)),
                 .height = int(both.size(2)),
                 .width = int(both.size(3))};
  if (p.both) torch::on_device_of(both, [&](auto& device) { beside(device, p); });
}

Tensor beside_op(const Tensor& input, const Tensor& small) {
  input.expect("the input", {-1, -1, -1, -1}, input.dtype());
  small.expect("the result", {input.size(0), input.size(1), -1, -1}, input.dtype());
  const Tensor both = input.new_empty({input.size(0), 2 * input.size(1), input.size(2), input.size(3)});
  run_beside(input.contiguous(), small.contiguous(), both);
  return both;
}

Tensor beside_backward_op(const Tensor& grad, int64_t height, int64_t width) {
  grad.expect("grad", {-1, grad.size(1) / 2 * 2, -1, -1}, grad.dtype());
  const Tensor small = grad.new_empty({grad.size(0), grad.size(1) / 2, height, width});
  run_beside({}, small, grad.contiguous());
  return small;
}

Tensor transposed_op(const Tensor& any, const torch::OptionalTensor& any_more,
                     const torch::OptionalTensor& any_onto) {
  any.expect("the matrices", {-1, -1, -1}, any.floating("the matrices"));
  const Tensor in = any.contiguous();
  const Tensor out = in.new_empty({in.size(0), in.size(2), in.size(1)});
  any_more.expect("the other matrices", in.shape(), in.dtype());
  any_onto.expect("what they are added to", out.shape(), in.dtype());
  const Tensor more = any_more.contiguous();
  const bool has_dense_matrices = any_onto && any_onto.stride(2) == 1 && any_onto.stride(1) == out.size(2);
  const Tensor onto = has_dense_matrices ? Tensor(any_onto) : any_onto.contiguous();
  const Transposition p{.in = in.data(),
                        .more = more.data(),
                        .onto = onto.data(),
                        .onto_pitch = onto ? onto.stride(0) : 0,
                        .out = out.data(),
                        .dtype = in.dtype(),
                        .count = in.size(0),
                        .rows = in.size(1),
                        .columns = in.size(2)};
  if (p.in) torch::on_device_of(in, [&](auto& device) { transpose(device, p); });
  return out;
}

}  // namespace
}  // namespace nearops::psa

void nearops::torch::register_operators(Library& library) {
  library.add<psa::to_matrix_op<false>>(
      "to_matrix(Tensor masks, bool distribute, SymInt mask_height, SymInt mask_width) -> Tensor");
  library.add<psa::beside_op>("beside(Tensor input, Tensor small) -> Tensor");
  library.add<psa::beside_backward_op>("beside_backward(Tensor grad, SymInt height, SymInt width) -> Tensor");
  library.add<psa::transposed_op>("transposed(Tensor matrices, Tensor? more, Tensor? onto) -> Tensor");
  library.add<psa::to_masks_op>(
      "to_masks(Tensor matrix, bool distribute, SymInt mask_height, SymInt mask_width) -> Tensor");
  library.add<psa::to_matrix_op<true>>(
      "softmax(Tensor masks, bool distribute, SymInt mask_height, SymInt mask_width) -> Tensor");
  library.add<psa::softmax_backward_op>(
      "softmax_backward(Tensor grad, Tensor out, bool distribute, SymInt mask_height, SymInt mask_width) -> "
      "Tensor");
}
