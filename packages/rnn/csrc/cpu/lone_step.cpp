// A layer's only step for a few rows. It reads each weight once and where it lies, which the library's
// products do not: they first copy it into panels.
#include "nearops/cpu/launch.h"
#include "nearops/cpu/shuffles.h"
#include "nearops/cpu/simd.h"
#include "problems.h"

namespace nearops::rnn {
namespace {

constexpr int kMostRows = 16;
constexpr int kOutputs = 4;  // rows of the weight that stream past together
constexpr int kRows = 2;     // of the batch, likewise
constexpr int kLanes = cpu::kLanes<float>;

// out = in times the transposed weight.
struct Product {
  const float *in, *weight;
  float* out;
  int64_t rows, inputs, outputs;
};

// Past the last row or output, that one stands in.
void multiply_tile(const Product& p, int64_t first_row, int64_t first_output) {
  const auto row = [&](int r) { return min(first_row + r, p.rows - 1); };
  const auto output = [&](int j) { return min(first_output + j, p.outputs - 1); };
  cpu::Vec<float> sums[kOutputs][kRows] = {};
  const auto add = [&](int64_t i, int64_t lanes) {
    NEAROPS_UNROLL
    for (int j = 0; j < kOutputs; ++j) {
      const auto weight = cpu::load_some(p.weight + output(j) * p.inputs + i, lanes);
      for (int r = 0; r < kRows; ++r)
        sums[j][r] += weight * cpu::load_some(p.in + row(r) * p.inputs + i, lanes);
    }
  };
  const int64_t whole = p.inputs / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) add(i, kLanes);
  if (whole < p.inputs) add(whole, p.inputs - whole);
  NEAROPS_UNROLL
  for (int n = 0; n < kOutputs * kRows; ++n)
    p.out[row(n % kRows) * p.outputs + output(n / kRows)] = cpu::sum_of(sums[n / kRows][n % kRows]);
}

const float* multiply(Cpu& device, const LoneStep& step, const void* in, const void* weight, int64_t inputs) {
  const int64_t outputs = step.gates() * step.units;
  const Product p{.in = static_cast<const float*>(in),
                  .weight = static_cast<const float*>(weight),
                  .out = device.scratch<float>(step.batch * outputs),
                  .rows = step.batch,
                  .inputs = inputs,
                  .outputs = outputs};
  cpu::for_each(device, "lone_step", ceil_div(outputs, kOutputs), p.rows * inputs, [&](int64_t tile) {
    for (int64_t row = 0; row < p.rows; row += kRows) multiply_tile(p, row, tile * kOutputs);
  });
  return p.out;
}

}  // namespace

bool takes_lone_step(Cpu&, const LoneStep& p) {
  return p.steps == 1 && !p.h && p.dtype == DType::Float32 && p.batch <= kMostRows && !switches.forced_path;
}

void lone_step(Cpu& device, const LoneStep& p) {
  float* const zeros = device.scratch<float>(p.batch * p.units);
  std::fill_n(zeros, p.batch * p.units, 0);
  Step cells{Sizes(p)};
  cells.old_h = p.first_h ? p.first_h : zeros;
  cells.state = !p.is_lstm() ? cells.old_h : p.first_c ? p.first_c : zeros;
  cells.input = multiply(device, p, p.x, p.input_weight, p.inputs);
  cells.hidden = multiply(device, p, cells.old_h, p.hidden_weight, p.units);
  cells.input_bias = p.input_bias;
  cells.hidden_bias = p.hidden_bias;
  cells.idle = p.idle;
  cells.reset = p.reset;
  cells.h = p.last_h;
  cells.c = p.c;
  step(device, cells);
  for (int64_t row = 0; row < p.batch; ++row) {
    std::copy_n(static_cast<const float*>(p.last_h) + row * p.units, p.units,
                static_cast<float*>(p.out) + row * p.out_pitch);
  }
}

}  // namespace nearops::rnn
