// The layer-norm cells, on either device. A team has one row of the batch at a time, and passes over it
// several times, since each norm needs sums over the whole row before its first result.
//
// `Team` is a CPU thread or a CUDA block. for_each(units, f) calls f(lanes) on its members' shares of the
// units, alike in every pass, so a member reads only the working memory that it wrote. sum(v) adds a V over
// all members. `lanes` moves a V between memory and registers: load(row, block) and store(row, block, v) take
// the share in that block of `units` numbers. only_real(v) zeroes the lanes past the last unit. The working
// memory and the sums are arrays of `Work`: numbers, laid out as a row is, or else a member's own V for each
// block.
#pragma once

#include <array>

#include "problems.h"

namespace nearops::rnn {

template <class T, class Team, class Gates = T>
class NormRow {
 public:
  using A = Acc<T>;
  using V = typename Team::V;
  using Work = typename Team::Work;

  // `work` has room for NormStep::work_size() numbers.
  NEAROPS_HD NormRow(const NormStep& p, const Team& team, int64_t row, Work* work)
      : p_(p), team_(team), row_(row), work_(work), input_(gates(p.input)), hidden_(gates(p.hidden)) {}

  // With a member's own copies of the row's gates.
  NEAROPS_HD NormRow(const NormStep& p, const Team& team, int64_t row, Work* work, const Gates* input,
                     const Gates* hidden)
      : p_(p), team_(team), row_(row), work_(work), input_(input), hidden_(hidden) {}

  // A backward pass adds the parameters' gradients to `sums`, unless that is null.
  template <Kind kKind, bool kBackward>
  NEAROPS_HD void run(const NormStepGrads& g, Work* sums) const {
    if constexpr (kBackward) {
      kKind == Kind::Lstm ? lstm_backward(g, sums) : gru_backward(g, sums);
    } else {
      kKind == Kind::Lstm ? lstm_forward() : gru_forward();
    }
  }

 private:
  NEAROPS_HD void gru_forward() const {
    const Norm norm = norm_of(input_, kGruGates);
    for_each([&](auto lanes) { lanes.store(states(p_.h), 0, gru_cell(lanes, norm).h()); });
  }

  NEAROPS_HD void gru_backward(const NormStepGrads& g, Work* sums) const {
    const Norm norm = norm_of(input_, kGruGates);
    for_each([&](auto lanes) {
      const Gru cell = gru_cell(lanes, norm);
      const V by_h = load_or(lanes, states(g.h), 0, 0);
      const V by_product = by_h * cell.update * (1 - cell.candidate * cell.candidate);
      lanes.store(work_, 0, by_product * cell.linear_candidate * cell.reset * (1 - cell.reset));
      lanes.store(work_, 1, by_product * cell.reset);
      lanes.store(work_, 2, by_h * (cell.candidate - cell.old_h) * cell.update * (1 - cell.update));
      if (g.state) lanes.store(states(g.state), 0, by_h * (1 - cell.update));
    });
    gates_backward(input_, kGruGates, norm, p_.input_weight, g.input, sums, from_block(sums, kGruGates));
  }

  NEAROPS_HD void lstm_forward() const {
    const auto [input_norm, hidden_norm] = norms_of(kLstmGates, input_, hidden_);
    const Norm cell_norm = open_gates(input_norm, hidden_norm);
    for_each([&](auto lanes) {
      lanes.store(states(p_.h), 0, lanes.load(work_, kOutput) * squashed_cell(lanes, cell_norm));
      lanes.store(states(p_.c), 0, lanes.load(work_, kCell));
    });
  }

  NEAROPS_HD void lstm_backward(const NormStepGrads& g, Work* sums) const {
    const auto [input_norm, hidden_norm] = norms_of(kLstmGates, input_, hidden_);
    const Norm cell_norm = open_gates(input_norm, hidden_norm);
    // From here on, each gate in the working memory gives way to its gradient.
    for_each([&](auto lanes) {
      const V by_h = load_or(lanes, states(g.h), 0, 0);
      const V output = lanes.load(work_, kOutput);
      const V squashed = squashed_cell(lanes, cell_norm);
      lanes.store(work_, kOutput, by_h * squashed * output * (1 - output));
      lanes.store(work_, kCellGrad, by_h * output * (1 - squashed * squashed));
    });
    const auto through_cell = [&](auto lanes, int, V from_norm) {
      const V by_c = from_norm + load_or(lanes, states(g.c), 0, 0);
      const V input = lanes.load(work_, kInput);
      const V forget = lanes.load(work_, kForget);
      const V candidate = lanes.load(work_, kCandidate);
      lanes.store(work_, kInput, by_c * candidate * input * (1 - input));
      lanes.store(work_, kForget, by_c * lanes.load(states(p_.state), 0) * forget * (1 - forget));
      lanes.store(work_, kCandidate, by_c * input * (1 - candidate * candidate));
      if (g.state) lanes.store(states(g.state), 0, by_c * forget);
    };
    Work* const cell_sums = from_block(sums, 3 * kLstmGates);
    norm_backward(from_block(work_, kCell), 1, cell_norm, p_.cell_weight, from_block(work_, kCellGrad),
                  cell_sums, from_block(cell_sums, 1), through_cell);
    gates_backward(input_, kLstmGates, input_norm, p_.input_weight, g.input, sums,
                   from_block(sums, 2 * kLstmGates));
    gates_backward(hidden_, kLstmGates, hidden_norm, p_.hidden_weight, g.hidden, from_block(sums, kLstmGates),
                   nullptr);
  }

  static constexpr int kGruGates = gates_of(Kind::Gru);
  static constexpr int kLstmGates = gates_of(Kind::Lstm);
  // The blocks of the LSTM's working memory.
  enum { kInput, kForget, kCandidate, kOutput, kCell, kCellGrad };
  static_assert(kCellGrad < NormStep::kWorkBlocks);

  struct Norm {
    A mean, inverse_deviation;
    NEAROPS_HD V operator()(V x) const { return (x - mean) * inverse_deviation; }
  };

  struct Gru {
    V reset, linear_candidate, candidate, update, old_h;
    NEAROPS_HD V h() const { return old_h + update * (candidate - old_h); }
  };

  // This row of an array that may be null.
  NEAROPS_HD T* gates(const void* array) const { return row_of(array, p_.gates()); }
  NEAROPS_HD T* states(const void* array) const { return row_of(array, 1); }
  NEAROPS_HD T* row_of(const void* array, int blocks) const {
    return from_block(static_cast<T*>(const_cast<void*>(array)), row_ * blocks);
  }
  template <class Number>
  NEAROPS_HD Number* from_block(Number* array, int64_t block) const {
    constexpr bool kIsOwn = std::is_same_v<Number, Work> && !std::is_same_v<Work, A>;
    return array ? array + block * (kIsOwn ? 1 : p_.units) : nullptr;
  }

  template <class F>
  NEAROPS_HD void for_each(F f) const {
    team_.for_each(p_.units, f);
  }

  NEAROPS_HD static V load_or(auto lanes, const void* array, int block, A otherwise) {
    return array ? lanes.load(static_cast<const T*>(array), block) : V{} + otherwise;
  }

  // Sums several numbers over the team. One that keeps its gates in registers needs one barrier for all.
  template <int N>
  NEAROPS_HD void sum_each(const V (&parts)[N], A (&sums)[N]) const {
    if constexpr (!std::is_same_v<Gates, T>) {
      team_.sum(parts, sums);
    } else {
      for (int i = 0; i < N; ++i) sums[i] = team_.sum(parts[i]);
    }
  }

  // In two passes, since the mean of the squares would cancel against the square of a large mean.
  template <class... Number>
  NEAROPS_HD auto norms_of(int blocks, const Number*... rows) const {
    constexpr int kCount = sizeof...(rows);
    const std::common_type_t<const Number*...> x[] = {rows...};
    const A count = A(blocks * p_.units);
    V totals[kCount] = {};
    for_each([&](auto lanes) {
      for (int i = 0; i < kCount; ++i) {
        for (int k = 0; k < blocks; ++k) totals[i] += lanes.load(x[i], k);
      }
    });
    A sums[kCount];
    sum_each(totals, sums);
    std::array<Norm, kCount> norms;
    for (int i = 0; i < kCount; ++i) norms[i].mean = sums[i] / count;
    V squares[kCount] = {};
    for_each([&](auto lanes) {
      for (int i = 0; i < kCount; ++i) {
        for (int k = 0; k < blocks; ++k) {
          const V gap = lanes.only_real(lanes.load(x[i], k) - norms[i].mean);
          squares[i] += gap * gap;
        }
      }
    });
    sum_each(squares, sums);
    for (int i = 0; i < kCount; ++i) norms[i].inverse_deviation = 1 / std::sqrt(sums[i] / count + A(p_.eps));
    return norms;
  }

  NEAROPS_HD Norm norm_of(const auto* x, int blocks) const { return norms_of(blocks, x)[0]; }

  NEAROPS_HD V weighted(auto lanes, const Gates* x, const Norm& norm, const void* weight, int gate) const {
    return norm(lanes.load(x, gate)) * load_or(lanes, weight, gate, 1);
  }

  NEAROPS_HD Gru gru_cell(auto lanes, const Norm& norm) const {
    const auto gate = [&](int k) {
      return weighted(lanes, input_, norm, p_.input_weight, k) + load_or(lanes, p_.bias, k, 0);
    };
    const V reset = sigmoid<Team>(gate(0));
    const V linear_candidate = gate(1);
    return {.reset = reset,
            .linear_candidate = linear_candidate,
            .candidate = hyperbolic_tangent<Team>(reset * linear_candidate),
            .update = sigmoid<Team>(gate(2) + A(p_.update_bias)),
            .old_h = lanes.load(states(p_.state), 0)};
  }

  // Puts the LSTM's gates and its new cell state in the working memory, and gives that state's norm.
  NEAROPS_HD Norm open_gates(const Norm& input_norm, const Norm& hidden_norm) const {
    for_each([&](auto lanes) {
      const auto gate = [&](int k) {
        return weighted(lanes, input_, input_norm, p_.input_weight, k) +
               weighted(lanes, hidden_, hidden_norm, p_.hidden_weight, k) + load_or(lanes, p_.bias, k, 0);
      };
      const V input = sigmoid<Team>(gate(kInput));
      const V forget = sigmoid<Team>(gate(kForget));
      const V candidate = hyperbolic_tangent<Team>(gate(kCandidate));
      lanes.store(work_, kInput, input);
      lanes.store(work_, kForget, forget);
      lanes.store(work_, kCandidate, candidate);
      lanes.store(work_, kOutput, sigmoid<Team>(gate(kOutput)));
      lanes.store(work_, kCell, forget * lanes.load(states(p_.state), 0) + input * candidate);
    });
    return norm_of(from_block(work_, kCell), 1);
  }

  NEAROPS_HD V squashed_cell(auto lanes, const Norm& norm) const {
    const V scaled = norm(lanes.load(work_, kCell)) * load_or(lanes, p_.cell_weight, 0, 1);
    return hyperbolic_tangent<Team>(scaled + load_or(lanes, p_.cell_bias, 0, 0));
  }

  // From the gradient of norm(x) * weight + bias, calls take(lanes, block, the gradient of x).
  template <class Number, class Take>
  NEAROPS_HD void norm_backward(const Number* x, int blocks, const Norm& norm, const void* weight,
                                const Work* grad, Work* weight_sums, Work* bias_sums, Take take) const {
    V total = {};
    V along = {};
    for_each([&](auto lanes) {
      for (int k = 0; k < blocks; ++k) {
        const V normed = norm(lanes.load(x, k));
        const V by_result = lanes.load(grad, k);
        const V by_normed = by_result * load_or(lanes, weight, k, 1);
        total += by_normed;
        along += by_normed * normed;
        if (weight_sums) lanes.store(weight_sums, k, lanes.load(weight_sums, k) + by_result * normed);
        if (bias_sums) lanes.store(bias_sums, k, lanes.load(bias_sums, k) + by_result);
      }
    });
    A sums[2];
    sum_each({total, along}, sums);
    const A share = 1 / A(blocks * p_.units);
    const A mean = sums[0] * share;
    const A mean_along = sums[1] * share;
    for_each([&](auto lanes) {
      for (int k = 0; k < blocks; ++k) {
        const V by_normed = lanes.load(grad, k) * load_or(lanes, weight, k, 1);
        take(lanes, k, (by_normed - mean - norm(lanes.load(x, k)) * mean_along) * norm.inverse_deviation);
      }
    });
  }

  // The same for the gates, whose gradients are in the working memory.
  NEAROPS_HD void gates_backward(const Gates* x, int blocks, const Norm& norm, const void* weight, void* out,
                                 Work* weight_sums, Work* bias_sums) const {
    if (!out && !weight_sums) return;
    norm_backward(x, blocks, norm, weight, work_, weight_sums, bias_sums,
                  [&](auto lanes, int gate, V gradient) {
                    if (out) lanes.store(gates(out), gate, gradient);
                  });
  }

  const NormStep& p_;
  const Team& team_;
  const int64_t row_;
  Work* const work_;
  const Gates *const input_, *const hidden_;
};

// The batch is dealt out to `count` teams. Each has its own working memory, and its own partial sums.
template <class T>
struct NormParts {
  int64_t count;
  Acc<T>* work;
  Acc<T>* partials;  // null unless the parameters' gradients are wanted

  template <class Device>
  NormParts(Device& device, const NormStep& p, int64_t count, bool sums)
      : count(count),
        work(device.template scratch<Acc<T>>(count * p.work_size())),
        partials(sums ? device.template scratch<Acc<T>>(count * p.parameter_size()) : nullptr) {}

  template <Kind kKind, bool kBackward, class Team>
  NEAROPS_HD void run(const NormStep& p, const NormStepGrads& g, const Team& team, int64_t part) const {
    Acc<T>* const sums = partials ? partials + part * p.parameter_size() : nullptr;
    if (sums) {
      team.for_each(p.units, [&](auto lanes) {
        for (int k = 0; k < p.parameter_blocks(); ++k) lanes.store(sums, k, typename Team::V{});
      });
    }
    for (int64_t row = part; row < p.batch; row += count) {
      NormRow<T, Team>(p, team, row, work + part * p.work_size()).template run<kKind, kBackward>(g, sums);
    }
  }
};

}  // namespace nearops::rnn
