// What a lane of a sliced kernel reads and writes: its runs of units, in a tile of the batch.
#pragma once

#include <array>

#include "cuda/cell_thread.cuh"
#include "cuda/sliced_tile.cuh"
#include "nearops/cuda/packet.cuh"

namespace nearops::rnn::sliced {

template <class T, Kind kKind, int Units, bool kBackward>
class Cells {
 public:
  static constexpr int kGates = gates_of(kKind);
  static constexpr bool kIsLstm = kKind == Kind::Lstm;
  static constexpr int kRun = Slice<T, Units>::kRun;
  static constexpr int kRunsToARow = Slice<T, Units>::kRunsToARow;
  static constexpr int kRuns = kOwnRows * kRunsToARow;
  using Transition = rnn::Transition<kKind, GpuMath<float>, float>;
  using Floats = Packet<T, kRun>;

  // A run as it lies in memory. Nothing waits for a load until it is widened.
  using Bits = std::tuple_element_t<kRun * sizeof(T) / 8, std::tuple<uint32_t, uint2, uint4>>;

  NEAROPS_D static Floats widened(const Bits& bits) {
    const auto words = std::bit_cast<Words>(bits);
    Floats numbers;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if constexpr (sizeof(T) == 2) {
        numbers[i] = i % 2 ? unpack_pair<T>(words[i / 2]).y : unpack_pair<T>(words[i / 2]).x;
      } else {
        numbers[i] = __uint_as_float(words[i]);
      }
    }
    return numbers;
  }

  // One of a lane's runs, in one of the block's tiles.
  struct Run {
    int place;  // of the tile, among those that the block holds
    int number;
    int row, unit;  // unless it is real, those of one that is
    bool real;

    NEAROPS_D int own_row() const { return number / kRunsToARow; }
    NEAROPS_D int row_after_first() const { return own_row() / 2 * 8 + own_row() % 2; }
    NEAROPS_D int own_unit() const { return number % kRunsToARow * kRun; }
  };

  // What a step reads beside the recurrent product. The forward pass has only the input.
  struct Given {
    Bits input[kGates], hidden[kGates], state, grad_h;
  };

  // Which rows of a tile are idle at a step, and which are reset. Each lane requests one flag.
  class Flags {
   public:
    NEAROPS_D Flags(const Sequence& p, int first_record, int tile)
        : flags_(lane_id() < kTileRows ? p.idle : p.reset) {
      const int row = min(tile * kTileRows + lane_id() % kTileRows, int(p.batch) - 1);
      const void* const anything = p.first_h;
      bits_ = *static_cast<const unsigned char*>(flags_ ? flags_ + first_record + row : anything);
    }

    // All lanes must call this, before the others.
    NEAROPS_D void gather() {
      bits_ = __ballot_sync(kAllLanes, flags_ && bits_) >> Slice<T, Units>::row_of(0);
    }

    NEAROPS_D bool is_idle(const Run& run) const { return bits_ >> run.row_after_first() & 1; }
    NEAROPS_D bool is_reset(const Run& run) const { return bits_ >> (kTileRows + run.row_after_first()) & 1; }

   private:
    const bool* const flags_;
    unsigned bits_;
  };

  const Sequence& p;
  const Plan& plan;
  const int units, steps, batch;
  const int first_unit;

  // The block must then meet at a barrier.
  NEAROPS_D Cells(const Sequence& p, const Plan& plan)
      : p(p),
        plan(plan),
        units(int(p.units)),
        steps(int(p.steps)),
        batch(int(p.batch)),
        first_unit(blockIdx.x % plan.slices * Units) {
    if (threadIdx.x >= Units) return;
    const persistent::Biases<T, kKind> own(p, min(first_unit + threadIdx.x, units - 1));
#pragma unroll
    for (int k = 0; k < kGates; ++k) biases(k)[threadIdx.x] = own.hidden[k];
    biases(kGates)[threadIdx.x] = own.candidate;
  }

  // Calls start(tile, place) on each of the warp's tiles, and then f(turn, tile, place) on each at every
  // step, with prefetch(turn, tile) for the call after it. A block with more tiles than it can hold takes
  // them in waves.
  template <class Start, class Prefetch, class F>
  NEAROPS_D void for_each_turn(Start start, Prefetch prefetch, F f) const {
    for (int first = blockIdx.x / plan.slices; first < plan.tiles; first += plan.held * plan.groups) {
      const int count = min(plan.held, ceil_div(plan.tiles - first, plan.groups));
      const auto tile_at = [&](int place) { return first + place * plan.groups; };
      for (int place = warp_id(); place < count; place += kWarps) start(tile_at(place), place);
      for (int turn = 0, place = warp_id(); turn < steps && place < count;) {
        const bool ends_turn = place + kWarps >= count;
        const int next_place = ends_turn ? warp_id() : place + kWarps;
        if (turn + ends_turn < steps) prefetch(turn + ends_turn, tile_at(next_place));
        f(turn, tile_at(place), place);
        turn += ends_turn;
        place = next_place;
      }
    }
  }

  NEAROPS_D Run run_of(int tile, int place, int number) const {
    Run run{.place = place, .number = number};
    const int row = tile * kTileRows + Slice<T, Units>::row_of(run.own_row());
    const int unit = first_unit + Slice<T, Units>::unit_of(run.own_unit());
    run.row = min(row, batch - 1);
    run.unit = min(unit, units - kRun);
    run.real = row < batch && unit < units;
    return run;
  }

  // The number of a step's first row, in the arrays that have time as their first axis.
  NEAROPS_D int first_record(int step) const { return (p.reverse ? steps - 1 - step : step) * batch; }

  // A run's place in an array that has `pitch` elements to a row.
  NEAROPS_D T* at(const void* array, int pitch, int first_record, const Run& run) const {
    return step_from(static_cast<T*>(const_cast<void*>(array)), first_record + run.row, pitch * sizeof(T)) +
           run.unit;
  }
  NEAROPS_D T* in_state(const void* array, int first_record, const Run& run) const {
    return at(array, units, first_record, run);
  }
  NEAROPS_D T* in_gates(const void* array, int first_record, const Run& run, int gate) const {
    return step_from(at(array, kGates * units, first_record, run), units, gate * sizeof(T));
  }

  NEAROPS_D static Bits load(const T* from) { return *reinterpret_cast<const Bits*>(from); }
  NEAROPS_D static void store(T* to, const Floats& numbers) {
    Words words;
#pragma unroll
    for (int i = 0; i < int(words.size()); ++i) {
      if constexpr (sizeof(T) == 2) {
        words[i] = pack_pair<T>(numbers[2 * i], numbers[2 * i + 1]);
      } else {
        words[i] = __float_as_uint(numbers[i]);
      }
    }
    __stwb(reinterpret_cast<Bits*>(to), std::bit_cast<Bits>(words));
  }

  // Multiplies a tile's rows of an array. Past the batch, the last stands in.
  template <class Weights>
  NEAROPS_D auto multiply(const void* array, int first_record, int tile) const {
    const auto row = [&](int half) {
      const int number = min(tile * kTileRows + lane_id() / 4 + 8 * half, batch - 1);
      return step_from(static_cast<const T*>(array), first_record + number, plan.inner_bytes);
    };
    return Weights::multiply(plan, row(0), row(1));
  }

  // See carried_floats(). No other lane touches them.
  NEAROPS_D Floats carried(const Run& run, int which) const {
    return from_vectors(carried_vector(run, which), 32);
  }
  NEAROPS_D void carry(const Run& run, int which, const Floats& numbers) const {
    const Vectors vectors = std::bit_cast<Vectors>(numbers);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) carried_vector(run, which)[32 * i] = vectors[i];
  }
  NEAROPS_D void start_carrying(int tile, int place, int which, const void* array) const {
#pragma unroll
    for (int number = 0; number < kRuns; ++number) {
      const Run run = run_of(tile, place, number);
      carry(run, which, array && run.real ? widened(load(in_state(array, 0, run))) : Floats{});
    }
  }

  // Asks L2 for the slice's part of a tile, in `Blocks` times the units of each row. Two lanes share a row.
  template <int Blocks = 1>
  NEAROPS_D void prefetch(const void* array, int pitch, int step, int tile) const {
    constexpr int kSector = 32 / sizeof(T);
    constexpr int kSectors = Units / kSector;
    const int row = tile * kTileRows + lane_id() / 2;
    if (!array || row >= batch) return;
    const T* const start =
        step_from(static_cast<const T*>(array), first_record(step) + row, pitch * sizeof(T));
#pragma unroll
    for (int i = 0; i < Blocks * kSectors; i += 2) {
      const int sector = i + lane_id() % 2;
      const int unit = first_unit + sector % kSectors * kSector;
      if (sector < Blocks * kSectors && unit < units)
        prefetch_to_l2(start + (sector / kSectors * units + unit));
    }
  }
  NEAROPS_D void prefetch_gates(const void* array, int step, int tile) const {
    prefetch<kGates>(array, kGates * units, step, tile);
  }

  NEAROPS_D Given request(int step, const Run& run) const {
    Given given{};
#pragma unroll
    for (int k = 0; k < kGates; ++k) given.input[k] = load(in_gates(p.input, first_record(step), run, k));
    return given;
  }

  // Calls f(i, what enters the cell, the hidden bias) on each unit of a run.
  template <class F>
  NEAROPS_D void for_each_unit(const Run& run, const Given& given, const Floats (&hidden)[kGates],
                               Floats state, F f) const {
    Floats all_biases[kGates + 1];
#pragma unroll
    for (int k = 0; k < kGates + !kIsLstm; ++k)
      all_biases[k] = from_vectors(reinterpret_cast<const Vector*>(biases(k) + (run.unit - first_unit)), 1);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      CellInput<kKind, float> in{.state = state[i]};
      float bias[kGates];
#pragma unroll
      for (int k = 0; k < kGates; ++k) {
        in.input[k] = widened(given.input[k])[i];
        in.hidden[k] = hidden[k][i];
        bias[k] = all_biases[k][i];
      }
      if (!kIsLstm) in.input[kGates - 1] += all_biases[kGates][i];
      f(i, in, bias);
    }
  }

 private:
  using Words = std::array<uint32_t, sizeof(Bits) / 4>;

  // A run of floats moves through shared memory in these.
  using Vector = std::conditional_t<kRun == 2, float2, float4>;
  static constexpr int kVectors = sizeof(Floats) / sizeof(Vector);
  using Vectors = std::array<Vector, kVectors>;

  NEAROPS_D static Floats from_vectors(const Vector* first, int step) {
    Vectors vectors;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = first[i * step];
    return std::bit_cast<Floats>(vectors);
  }

  NEAROPS_D float* biases(int k) const { return shared_memory<float>(plan.biases_at) + k * Units; }

  NEAROPS_D Vector* carried_vector(const Run& run, int which) const {
    const int number = (run.place * carried_floats(kBackward) + which) * kRuns + run.number;
    return shared_memory<Vector>(plan.states_at) + number * kVectors * 32 + lane_id();
  }
};

}  // namespace nearops::rnn::sliced
