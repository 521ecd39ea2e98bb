// The recurrent product of a small batch. Each panel of the weights streams past the rows, two at a time.
#include "cpu/thin_product.h"

#include <numeric>

#include "nearops/cpu/launch.h"
#include "nearops/cpu/simd.h"

namespace nearops::rnn {
namespace {

constexpr int kPrefetchLines = 32;  // how far ahead

struct Product {
  const void *in, *panels;
  void* out;
  int64_t rows, inputs, outputs;
  bool from_end;
};

template <class A, int Bytes, int Vectors, int Rows>
void multiply_rows(const Product& p, int64_t panel, int64_t row) {
  constexpr int kLanes = cpu::kLanes<A, Bytes>;
  constexpr int kWidth = Vectors * kLanes;
  constexpr int kLine = cpu::kLanes<A, 64>;
  const A* weights = static_cast<const A*>(p.panels) + panel * p.inputs * kWidth;
  const A* in = static_cast<const A*>(p.in) + row * p.inputs;
  cpu::Vec<A, Bytes> sums[Rows][Vectors] = {};
  for (int64_t i = 0; i < p.inputs; ++i, weights += kWidth) {
    for (int line = 0; line < kWidth; line += kLine)
      __builtin_prefetch(weights + line + kPrefetchLines * kLine);
    NEAROPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const auto weight = cpu::load_shared<Bytes>(weights + v * kLanes);
      for (int r = 0; r < Rows; ++r) sums[r][v] += in[r * p.inputs + i] * weight;
    }
  }
  A* out = static_cast<A*>(p.out) + row * p.outputs + panel * kWidth;
  NEAROPS_UNROLL
  for (int k = 0; k < Vectors * Rows; ++k)
    cpu::store(out + k % Rows * p.outputs + k / Rows * kLanes, sums[k % Rows][k / Rows]);
}

// Calls f.operator()<A, Bytes>(a panel's number of vectors as a constant).
template <class F>
void with_panel(int64_t outputs, DType dtype, F f) {
  with_accumulator(dtype, [&]<class A>() {
    cpu::with_vector_size<A>(outputs % 64 == 0, [&]<int Bytes>() {
      with_ceiling<1, 2, 4>(int(std::gcd(outputs / cpu::kLanes<A, Bytes>, 4)),
                            [&](auto vectors) { f.template operator()<A, Bytes>(vectors); });
    });
  });
}

}  // namespace

ThinProduct::ThinProduct(Cpu& device, const View<2>& weight)
    : device_(device),
      inputs_(weight.size[0]),
      outputs_(weight.size[1]),
      dtype_(weight.dtype),
      panels_(device.scratch<char>(weight.numel() * bytes_of(dtype_))) {
  with_panel(outputs_, dtype_, [&]<class A, int Bytes>(int vectors) {
    constexpr int kLine = cpu::kLanes<A, 64>;  // inputs at a time, which keeps a transposing copy in L1
    const int width = vectors * cpu::kLanes<A, Bytes>;
    cpu::for_each(device, "panels", outputs_ / width, inputs_ * width, [&](int64_t panel) {
      A* const to = static_cast<A*>(panels_) + panel * inputs_ * width;
      for (int64_t first = 0; first < inputs_; first += kLine) {
        for (int j = 0; j < width; ++j) {
          for (int64_t i = first; i < min(first + kLine, inputs_); ++i)
            to[i * width + j] = *weight.at<A>(i, panel * width + j);
        }
      }
    });
  });
}

void ThinProduct::multiply(const void* in, int64_t rows, void* out) {
  from_end_ = !from_end_;
  const Product problem{.in = in,
                        .panels = panels_,
                        .out = out,
                        .rows = rows,
                        .inputs = inputs_,
                        .outputs = outputs_,
                        .from_end = from_end_};
  with_panel(outputs_, dtype_, [&]<class A, int Bytes>(auto vectors) {
    const int64_t panels = problem.outputs / (vectors * cpu::kLanes<A, Bytes>);
    cpu::launch<Bytes>(device_, "thin_product", panels, problem.rows * problem.inputs * vectors,
                       [&](int64_t begin, int64_t end) {
                         const Product p = problem;  // a copy that no store can alias
                         for (int64_t i = begin; i < end; ++i) {
                           const int64_t panel = p.from_end ? begin + end - 1 - i : i;
                           for (int64_t row = 0; row + 2 <= p.rows; row += 2)
                             multiply_rows<A, Bytes, vectors, 2>(p, panel, row);
                           if (p.rows % 2) multiply_rows<A, Bytes, vectors, 1>(p, panel, p.rows - 1);
                         }
                       });
  });
}

}  // namespace nearops::rnn
