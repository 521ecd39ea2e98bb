// The formulas of both cells and their derivatives, for every kernel. V is a number or a CPU vector, and
// Math gives its exponential and reciprocal.
#pragma once

#include "nearops/core/numerics.h"

namespace nearops::rnn {

enum class Kind { Gru, Lstm };

NEAROPS_HD constexpr int gates_of(Kind kind) { return kind == Kind::Lstm ? 4 : 3; }

// Calls f.operator()<kind>().
template <class F>
void with_kind(Kind kind, F f) {
  kind == Kind::Lstm ? f.template operator()<Kind::Lstm>() : f.template operator()<Kind::Gru>();
}

// A base for the Math of a kernel that would rather work out a number in vain than wait for a condition.
struct Branchless {};

template <class Math, class V>
NEAROPS_HD V sigmoid(V x) {
  return Math::reciprocal(1 + Math::exp(-x));
}

template <class Math, class V>
NEAROPS_HD V hyperbolic_tangent(V x) {
  // Near 0 the usual form cancels, and the series takes over.
  using A = typename Math::Number;
  constexpr A kNearZero = sizeof(A) == 4 ? 2e-2 : 2e-4;
  const V square = x * x;
  const V series = x + x * square * (A(-1) / 3 + square * (A(2) / 15 - square * (A(17) / 315)));
  if constexpr (std::is_base_of_v<Branchless, Math>) {
    const V usual = 2 * sigmoid<Math>(2 * x) - 1;
    return square < kNearZero ? series : usual;
  } else {
    return square < kNearZero ? series : 2 * sigmoid<Math>(2 * x) - 1;
  }
}

// What enters a cell, or the gradients of that. The biases are in the gates; `state` is the LSTM's c or the
// GRU's h.
template <Kind kKind, class V>
struct CellInput {
  V input[gates_of(kKind)];
  V hidden[gates_of(kKind)];
  V state;
};

// What leaves it, or the gradients of that. The GRU has no c.
template <class V>
struct CellOutput {
  V h, c;
};

template <class Math, class V>
struct LstmCell {
  V i, f, g, o, old_c, c, tanh_c;

  NEAROPS_HD explicit LstmCell(const CellInput<Kind::Lstm, V>& in)
      : i(sigmoid<Math>(in.input[0] + in.hidden[0])),
        f(sigmoid<Math>(in.input[1] + in.hidden[1])),
        g(hyperbolic_tangent<Math>(in.input[2] + in.hidden[2])),
        o(sigmoid<Math>(in.input[3] + in.hidden[3])),
        old_c(in.state),
        c(f * old_c + i * g),
        tanh_c(hyperbolic_tangent<Math>(c)) {}

  NEAROPS_HD CellOutput<V> forward() const { return {o * tanh_c, c}; }

  NEAROPS_HD CellInput<Kind::Lstm, V> backward(const CellOutput<V>& grad) const {
    const V by_c = grad.c + grad.h * o * (1 - tanh_c * tanh_c);
    const V by_i = by_c * g * i * (1 - i);
    const V by_f = by_c * old_c * f * (1 - f);
    const V by_g = by_c * i * (1 - g * g);
    const V by_o = grad.h * tanh_c * o * (1 - o);
    return {{by_i, by_f, by_g, by_o}, {by_i, by_f, by_g, by_o}, by_c * f};
  }
};

template <class Math, class V>
struct GruCell {
  V r, z, hidden_n, n, old_h;

  NEAROPS_HD explicit GruCell(const CellInput<Kind::Gru, V>& in)
      : r(sigmoid<Math>(in.input[0] + in.hidden[0])),
        z(sigmoid<Math>(in.input[1] + in.hidden[1])),
        hidden_n(in.hidden[2]),
        n(hyperbolic_tangent<Math>(in.input[2] + r * hidden_n)),
        old_h(in.state) {}

  NEAROPS_HD CellOutput<V> forward() const { return {n + z * (old_h - n), V{}}; }

  NEAROPS_HD CellInput<Kind::Gru, V> backward(const CellOutput<V>& grad) const {
    const V by_n = grad.h * (1 - z) * (1 - n * n);
    const V by_r = by_n * hidden_n * r * (1 - r);
    const V by_z = grad.h * (old_h - n) * z * (1 - z);
    return {{by_r, by_z, by_n}, {by_r, by_z, by_n * r}, grad.h * z};
  }
};

template <Kind kKind, class Math, class V>
using Cell = std::conditional_t<kKind == Kind::Lstm, LstmCell<Math, V>, GruCell<Math, V>>;

// The LSTM needs only this of a gate's two products, so a sequence may keep it in place of the input's.
template <class V>
NEAROPS_HD V summed_gate(V input, V hidden, bool reset) {
  return reset ? input : input + hidden;
}

// One step of a sequence for one unit. After a reset, the cell sees a state of zero; past the sequence's
// length it is idle, and hands its state on. `in.hidden` is the recurrent product alone.
template <Kind kKind, class Math, class V>
struct Transition {
  bool idle, reset;

  NEAROPS_HD Cell<kKind, Math, V> cell(CellInput<kKind, V> in,
                                       const V (&hidden_bias)[gates_of(kKind)]) const {
    for (int k = 0; k < gates_of(kKind); ++k) in.hidden[k] = (reset ? V{} : in.hidden[k]) + hidden_bias[k];
    in.state = reset ? V{} : in.state;
    return Cell<kKind, Math, V>(in);
  }

  NEAROPS_HD CellOutput<V> forward(const CellInput<kKind, V>& in, const V (&hidden_bias)[gates_of(kKind)],
                                   V old_h) const {
    return idle ? CellOutput<V>{old_h, in.state} : cell(in, hidden_bias).forward();
  }

  // Turns `carry` from the gradient of the new state into that of the old, but for the share that
  // passes through the recurrent product. Returns the gates' gradients.
  NEAROPS_HD CellInput<kKind, V> backward(const CellInput<kKind, V>& in,
                                          const V (&hidden_bias)[gates_of(kKind)],
                                          CellOutput<V>& carry) const {
    if (idle) return CellInput<kKind, V>{{V{}}, {V{}}, V{}};
    const CellInput<kKind, V> grads = cell(in, hidden_bias).backward(carry);
    const V by_state = reset ? V{} : grads.state;
    carry = kKind == Kind::Lstm ? CellOutput<V>{V{}, by_state} : CellOutput<V>{by_state, V{}};
    return grads;
  }
};

}  // namespace nearops::rnn
