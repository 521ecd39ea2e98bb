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
  const int row, state_step, gates_step;  // fits() keeps a step's arrays small
  const bool real;
  float hidden_bias[Gates];

  NEAROPS_D Seat(const Sequence& p, const Plan& plan, int first_row)
      : p(p),
        unit(blockIdx.x % plan.blocks_per_group * kUnits + threadIdx.x % kUnits),
        rows(int(lesser(p.batch - first_row, plan.rows))),
        row(first_row + threadIdx.x / kUnits),
        state_step(int(p.batch * p.units)),
        gates_step(Gates * state_step),
        real(unit < p.units && threadIdx.x / kUnits < rows) {
#pragma unroll
    for (int k = 0; k < Gates; ++k) hidden_bias[k] = read(p.hidden_bias, k * p.units + unit);
  }

  NEAROPS_D int time(int step) const { return p.reverse ? int(p.steps) - 1 - step : step; }
  NEAROPS_D int64_t in_state(int time) const {
    return int64_t(time) * state_step + (row * int(p.units) + unit);
  }
  NEAROPS_D int64_t in_gates(int time, int gate) const {
    return int64_t(time) * gates_step + ((row * Gates + gate) * int(p.units) + unit);
  }

  // Brings the gates of a later step to L2, so that waiting for memory never holds up the wait for other
  // blocks.
  NEAROPS_D void prefetch(const void* gates, int step) const {
    if (real && unit % kUnits < Gates && step >= 0 && step < p.steps) {
      prefetch_to_l2(static_cast<const T*>(gates) + in_gates(time(step), unit % kUnits));
    }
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

  NEAROPS_D Given given(int step, const SequenceGrads* g) const {
    Given result{};
    if (!real || step < 0 || step >= p.steps) return result;
    const int time = this->time(step);
    const auto flag = [&](const bool* flags) {
      return flags ? reinterpret_cast<const unsigned char*>(flags)[int64_t(time) * int(p.batch) + row] : 0;
    };
    result.idle = flag(p.idle), result.reset = flag(p.reset);
#pragma unroll
    for (int k = 0; k < Gates; ++k) {
      result.in.input[k] = read(p.input, in_gates(time, k));
      if (g) result.in.hidden[k] = read(p.hidden, in_gates(time, k));
    }
    if (!g) return result;
    const void* states = step == 0 ? (Gates == 4 ? p.first_c : p.first_h) : (Gates == 4 ? p.c : p.h);
    result.in.state = read(states, in_state(step == 0 ? 0 : this->time(step - 1)));
    result.grad_h = read(g->h, in_state(time));
    return result;
  }
};

// With kCluster, each group is a cluster and has a single tile of rows.
template <class T, int Gates, int Chunks, bool kCluster>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Sequence p, Plan plan, const T* weight) {
  const int units = int(p.units), steps = int(p.steps);
  const RecurrentTile<T, Gates, Chunks> tile(weight, units, blockIdx.x % plan.blocks_per_group * kUnits,
                                             p.units * p.units, p.units);
  Inbox<T>& inbox = *shared_memory<Inbox<T>>();
  if constexpr (kCluster) inbox.open();
  T* const h = static_cast<T*>(p.h);
  for (int first = blockIdx.x / plan.blocks_per_group * plan.rows; first < p.batch;
       first += plan.groups * plan.rows) {
    const Seat<T, Gates> seat(p, plan, first);
    CellOutput<float> state{seat.read(p.first_h, seat.in_state(0)), seat.read(p.first_c, seat.in_state(0))};
    uint4 operands[2][Chunks];
    fetch_present(operands, tile.pieces(static_cast<const T*>(p.first_h) + first * units, units, seat.rows));
    auto given = seat.given(0, nullptr);
    for (int step = 0;; ++step) {
      const int time = seat.time(step);
      const float4 product = tile.times_state(operands, seat.rows);
      const float hidden[4] = {product.x, product.y, product.z, product.w};
      CellInput<Gates, float> in;
#pragma unroll
      for (int k = 0; k < Gates; ++k) in.input[k] = given.in.input[k], in.hidden[k] = hidden[k];
      in.state = Gates == 4 ? state.c : state.h;
      state = given.transition().forward(in, seat.hidden_bias, state.h);
      if constexpr (kCluster) {
        inbox.send(step, plan.blocks_per_group, seat.unit, state.h, seat.real && step + 1 < steps);
      } else {
        publish(h + seat.in_state(time), state.h, seat.real);
      }

      given = seat.given(step + 1, nullptr);
      seat.prefetch(p.input, step + 4);
      if (kCluster) seat.write(h, seat.in_state(time), state.h);
      if (!kCluster && seat.real && step + 2 < steps) prefetch_to_l2(h + seat.in_state(seat.time(step + 2)));
      seat.write(p.c, seat.in_state(time), state.c);
#pragma unroll
      for (int k = 0; k < Gates; ++k) seat.write(p.hidden, seat.in_gates(time, k), hidden[k]);
      if (step + 1 == steps) break;
      if constexpr (kCluster) {
        fetch_present(operands, tile.pieces(inbox.receive(step, seat.rows * units), inbox.kPitch, seat.rows));
      } else {
        fetch_published(operands,
                        tile.pieces(h + (int64_t(time) * seat.state_step + first * units), units, seat.rows));
      }
    }
  }
  if constexpr (kCluster) sync_cluster();
}

template <class T, int Gates, int Chunks>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Sequence p, const __grid_constant__ SequenceGrads g, Plan plan,
                    const T* weight) {
  const RecurrentTile<T, Gates, Chunks> tile(
      weight, int(p.units), blockIdx.x % plan.blocks_per_group * kUnits, p.units, Gates * p.units);
  T* const grad_hidden = static_cast<T*>(g.hidden);
  for (int first = blockIdx.x / plan.blocks_per_group * plan.rows; first < p.batch;
       first += plan.groups * plan.rows) {
    const Seat<T, Gates> seat(p, plan, first);
    CellOutput<float> carry{seat.read(g.carried_h, seat.in_state(0)),
                            seat.read(g.carried_c, seat.in_state(0))};
    auto given = seat.given(p.steps - 1, &g);
    for (int step = p.steps - 1;; --step) {
      const int time = seat.time(step);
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
      for (int k = 0; k < Gates && Gates == 3; ++k)
        seat.write(g.input, seat.in_gates(time, k), grads.input[k]);
      seat.prefetch(grad_hidden, step - 2), seat.prefetch(p.input, step - 4),
          seat.prefetch(p.hidden, step - 4);
      if (step == 0) break;

      const bool cut = given.reset | given.idle;
      given = seat.given(step - 1, &g);
      const float recurrent = tile.times_gate_grads(
          grad_hidden + (int64_t(time) * seat.gates_step + first * Gates * int(p.units)), seat.rows);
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
  if (p.units * bytes_of(p.dtype) % 16 != 0 || p.units > 1024 || p.steps >> 30 || chunks_of(p) > kMostChunks)
    return false;
  const Plan plan(device, p);
  return p.batch <= int64_t(kMostTurns) * plan.groups * plan.rows;
}

void forward(Cuda& device, const Sequence& p, const void* weight) {
  with_tile(device, p, [&]<class T, int Gates, int Chunks>(Plan plan, const Grid& grid) {
    if constexpr (Chunks * kWarps * kChunkBytes <= kMostInCluster * kUnits * sizeof(T)) {
      const auto kernel = forward_kernel<T, Gates, Chunks, true>;
      // Far more shared memory than the Inbox needs, so that no two blocks share a multiprocessor.
      const Grid clusters{.blocks = grid.blocks,
                          .threads = kThreads,
                          .shared_bytes = gpu(device).shared_bytes / 2,
                          .cluster = plan.blocks_per_group};
      if (clusters.cluster > 1 && p.batch <= plan.groups * plan.rows &&
          resident_clusters(device, kernel, clusters) >= plan.groups) {
        return launch(device, "sequence_in_clusters/persistent", kernel, clusters, p, plan,
                      static_cast<const T*>(weight));
      }
    }
    fill_bytes(device, p.h, kUnwritten & 0xff, p.steps * p.batch * p.units * bytes_of(p.dtype));
    launch(device, "sequence/persistent", forward_kernel<T, Gates, Chunks, false>, grid, p, plan,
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
