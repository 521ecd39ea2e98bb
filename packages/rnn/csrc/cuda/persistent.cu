// A whole sequence in one kernel. A thread has one unit of one row, and keeps its state in float32.
// See recurrent_tile.cuh.
#include "cuda/math.cuh"
#include "cuda/recurrent_tile.cuh"
#include "nearops/cuda/launch.cuh"

namespace nearops::rnn::persistent {
namespace {

// The blocks form `groups`, each with all the units, which take turns at tiles of `rows` rows.
struct Plan {
  int blocks_per_group, groups, rows;

  Plan(Cuda& device, const Sequence& p) : blocks_per_group(int(ceil_div(p.units, kUnits))) {
    const int most = gpu(device).multiprocessors / blocks_per_group;
    rows = p.batch <= 8 * most ? 8 : kMostRows;
    groups = int(lesser(ceil_div(p.batch, rows), most));
  }
};

// A thread's unit and row, within one tile of rows.
template <class T, int Gates>
struct Seat {
  const Sequence& p;
  const int unit, rows;
  const int64_t first_row, row;
  const bool real;
  float hidden_bias[Gates];

  NEAROPS_D Seat(const Sequence& p, const Plan& plan, int64_t first_row)
      : p(p),
        unit(blockIdx.x % plan.blocks_per_group * kUnits + threadIdx.x % kUnits),
        rows(int(lesser(p.batch - first_row, plan.rows))),
        first_row(first_row),
        row(first_row + threadIdx.x / kUnits),
        real(unit < p.units && threadIdx.x / kUnits < rows) {
#pragma unroll
    for (int k = 0; k < Gates; ++k) hidden_bias[k] = read(p.hidden_bias, k * p.units + unit);
  }

  NEAROPS_D int64_t in_state(int64_t time) const { return (time * p.batch + row) * p.units + unit; }
  NEAROPS_D int64_t in_gates(int64_t time, int gate) const {
    return ((time * p.batch + row) * Gates + gate) * p.units + unit;
  }

  NEAROPS_D T read(const void* array, int64_t i) const {
    return real && array ? static_cast<const T*>(array)[i] : T{};
  }
  NEAROPS_D void write(void* array, int64_t i, float number) const {
    if (real && array) static_cast<T*>(array)[i] = T(number);
  }

  // What a step reads beside the recurrent product. It is read a step ahead, and converted only when used.
  struct Given {
    CellInput<Gates, T> in;
    T grad_h;
    unsigned char idle, reset;

    NEAROPS_D Transition<Gates, GpuMath<float>, float> transition() const { return {idle != 0, reset != 0}; }
  };

  NEAROPS_D Given given(int64_t step, const SequenceGrads* g) const {
    Given result{};
    if (!real || step < 0 || step >= p.steps) return result;
    const int64_t time = p.time(step);
    const auto flag = [&](const bool* flags) {
      return flags ? reinterpret_cast<const unsigned char*>(flags)[time * p.batch + row] : 0;
    };
    result.idle = flag(p.idle), result.reset = flag(p.reset);
#pragma unroll
    for (int k = 0; k < Gates; ++k) {
      result.in.input[k] = read(p.input, in_gates(time, k));
      if (g) result.in.hidden[k] = read(p.hidden, in_gates(time, k));
    }
    if (!g) return result;
    const void* states = step == 0 ? (Gates == 4 ? p.first_c : p.first_h) : (Gates == 4 ? p.c : p.h);
    result.in.state = read(states, in_state(step == 0 ? 0 : p.time(step - 1)));
    result.grad_h = read(g->h, in_state(time));
    return result;
  }
};

template <class T, int Gates, int Chunks>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Sequence p, Plan plan, const T* weight) {
  const RecurrentTile<T, Gates, Chunks> tile(
      weight, int(p.units), blockIdx.x % plan.blocks_per_group * kUnits, p.units * p.units, p.units);
  T* const h = static_cast<T*>(p.h);
  for (int64_t first = blockIdx.x / plan.blocks_per_group * plan.rows; first < p.batch;
       first += plan.groups * plan.rows) {
    const Seat<T, Gates> seat(p, plan, first);
    CellOutput<float> state{seat.read(p.first_h, seat.in_state(0)), seat.read(p.first_c, seat.in_state(0))};
    const T* old_h = static_cast<const T*>(p.first_h) + first * p.units;
    auto next = seat.given(0, nullptr);
    for (int64_t step = 0; step < p.steps; ++step) {
      const int64_t time = p.time(step);
      const auto given = next;
      next = seat.given(step + 1, nullptr);
      const float4 product = tile.times_state(old_h, seat.rows, step > 0);
      const float hidden[4] = {product.x, product.y, product.z, product.w};
      CellInput<Gates, float> in;
#pragma unroll
      for (int k = 0; k < Gates; ++k) in.input[k] = given.in.input[k], in.hidden[k] = hidden[k];
      in.state = Gates == 4 ? state.c : state.h;
      state = given.transition().forward(in, seat.hidden_bias, state.h);
      publish(h + seat.in_state(time), state.h, seat.real);

      if (seat.real && step + 2 < p.steps) prefetch_to_l2(h + seat.in_state(p.time(step + 2)));
      seat.write(p.c, seat.in_state(time), state.c);
#pragma unroll
      for (int k = 0; k < Gates; ++k) seat.write(p.hidden, seat.in_gates(time, k), hidden[k]);
      old_h = h + (time * p.batch + first) * p.units;
    }
  }
}

template <class T, int Gates, int Chunks>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g, Plan plan,
                    const T* weight) {
  const RecurrentTile<T, Gates, Chunks> tile(
      weight, int(p.units), blockIdx.x % plan.blocks_per_group * kUnits, p.units, Gates * p.units);
  T* const grad_hidden = static_cast<T*>(g.hidden);
  for (int64_t first = blockIdx.x / plan.blocks_per_group * plan.rows; first < p.batch;
       first += plan.groups * plan.rows) {
    const Seat<T, Gates> seat(p, plan, first);
    CellOutput<float> carry{seat.read(g.carried_h, seat.in_state(0)),
                            seat.read(g.carried_c, seat.in_state(0))};
    auto given = seat.given(p.steps - 1, &g);
    for (int64_t step = p.steps - 1;; --step) {
      const int64_t time = p.time(step);
      CellInput<Gates, float> in;
#pragma unroll
      for (int k = 0; k < Gates; ++k) in.input[k] = given.in.input[k], in.hidden[k] = given.in.hidden[k];
      in.state = given.in.state;
      carry.h += given.grad_h;
      const CellInput<Gates, float> grads = given.transition().backward(in, seat.hidden_bias, carry);
#pragma unroll
      for (int k = 0; k < Gates; ++k)
        publish(grad_hidden + seat.in_gates(time, k), grads.hidden[k], seat.real);
#pragma unroll
      for (int k = 0; k < Gates; ++k) {
        if (Gates == 3) seat.write(g.input, seat.in_gates(time, k), grads.input[k]);
        if (seat.real && step >= 2) prefetch_to_l2(grad_hidden + seat.in_gates(p.time(step - 2), k));
      }
      if (step == 0) break;

      const bool cut = given.reset;
      given = seat.given(step - 1, &g);
      const float recurrent =
          tile.times_gate_grads(grad_hidden + (time * p.batch + first) * Gates * p.units, seat.rows);
      carry.h += cut ? 0 : recurrent;
    }
    seat.write(g.carried_h, seat.in_state(0), carry.h);
    seat.write(g.carried_c, seat.in_state(0), carry.c);
  }
}

int chunks_of(const Sequence& p) { return int(ceil_div(p.units * bytes_of(p.dtype), kWarps * kChunkBytes)); }

// Calls f.operator()<T, Gates, Chunks>(plan, grid).
template <class F>
void with_tile(Cuda& device, const Sequence& p, F f) {
  const Plan plan(device, p);
  const Grid grid{.blocks = plan.groups * plan.blocks_per_group, .threads = kThreads, .cooperative = true};
  with_float_or_half(p.dtype, [&]<class T>() {
    with_ceiling<1, 2, 3, kMostChunks>(chunks_of(p), [&](auto chunks) {
      p.is_lstm() ? f.template operator()<T, 4, chunks>(plan, grid)
                  : f.template operator()<T, 3, chunks>(plan, grid);
    });
  });
}

}  // namespace

bool fits(Cuda& device, const Sequence& p) {
  constexpr int kMostTurns = 4;  // beyond that, a matrix product per step is quicker
  if (!may_run_tuned(device) || !(is_half(p.dtype) || (p.dtype == DType::Float32 && p.allow_tf32)))
    return false;
  if (p.units * bytes_of(p.dtype) % 16 != 0 || p.units > 1024 || chunks_of(p) > kMostChunks) return false;
  const Plan plan(device, p);
  return p.batch <= int64_t(kMostTurns) * plan.groups * plan.rows;
}

void forward(Cuda& device, const Sequence& p, const void* weight) {
  fill_bytes(device, p.h, kUnwritten & 0xff, p.steps * p.batch * p.units * bytes_of(p.dtype));
  with_tile(device, p, [&]<class T, int Gates, int Chunks>(const Plan& plan, const Grid& grid) {
    launch(device, "sequence/persistent", forward_kernel<T, Gates, Chunks>, grid, p, plan,
           static_cast<const T*>(weight));
  });
}

void backward(Cuda& device, const Sequence& p, const SequenceGrads& g, const void* weight) {
  fill_bytes(device, g.hidden, kUnwritten & 0xff, p.steps * p.batch * p.gates * p.units * bytes_of(p.dtype));
  with_tile(device, p, [&]<class T, int Gates, int Chunks>(const Plan& plan, const Grid& grid) {
    launch(device, "sequence_grads/persistent", backward_kernel<T, Gates, Chunks>, grid, p, g, plan,
           static_cast<const T*>(weight));
  });
}

}  // namespace nearops::rnn::persistent
