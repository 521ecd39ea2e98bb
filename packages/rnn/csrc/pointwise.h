// One step for a few neighbouring units of one row, on either device.
//
// `Units` moves them between memory and a Block, which holds kCount values of the cell's V: load(array,
// index) gives zeros for a null array, and store(array, index, block) passes over one. It also is the cell's
// Math. load_once() is for an array that is there, and that no kernel reads again soon. With kHasWide,
// load_wide() and store_wide() take an array of float32. With kMaySum, an LSTM's step may keep its gates
// summed. With kTakesParts, the recurrent gradient may come in several.
#pragma once

#include "problems.h"

namespace nearops::rnn {

template <Kind kKind, class Units>
class Pointwise {
 public:
  static constexpr int kGates = gates_of(kKind);
  static constexpr bool kMaySum = Units::kMaySum && kKind == Kind::Lstm;

  NEAROPS_HD Pointwise(const Step& p, Units units, int64_t row, int64_t unit)
      : p_(p),
        units_(units),
        row_(row),
        in_state_(row * p.units + unit),
        in_gates_(row * kGates * p.units + unit),
        transition_{p.idle && p.idle[row], p.reset && p.reset[row]} {
    NEAROPS_UNROLL
    for (int k = 0; k < kGates; ++k) {
      in_.input[k] = units.load_once(p.input, in_gates_ + k * p.units);
      in_.hidden[k] = units.load_once(has_hidden() ? p.hidden : p.input, in_gates_ + k * p.units);
      input_bias_[k] = units.load(p.input_bias, unit + k * p.units);
      hidden_bias_[k] = units.load(p.hidden_bias, unit + k * p.units);
    }
    in_.state = load_carried(p.state, p.is_first ? nullptr : p.wide_state);
  }

  NEAROPS_HD void forward() const {
    const Transition<kKind, Units, V> transition{transition_.idle, transition_.reset || p_.resets_all};
    Block h = units_.load(transition.idle ? p_.old_h : nullptr, in_state_);
    Block c;
    for_each_value([&](int i, const auto& in, const auto& bias) {
      const CellOutput<V> out = transition.forward(in, bias, h[i]);
      h[i] = kKind == Kind::Gru && transition.idle ? in.state : out.h;
      c[i] = out.c;
    });
    if (kMaySum && p_.summed) store_summed_gates(transition.reset);
    store_wide(p_.wide_state, kKind == Kind::Lstm ? c : h);
    units_.store(p_.h, in_state_, h);
    units_.store(p_.last_h, in_state_, h);
    units_.store(p_.c, in_state_, c);
  }

  // Calls add(k, gradient) for the k'th block of StepGrads::sums.
  template <class Add>
  NEAROPS_HD void backward(const StepGrads& g, Add add) const {
    const bool cut = (g.next_reset && g.next_reset[row_]) || (g.next_idle && g.next_idle[row_]);
    const Block carried =
        load_carried(g.carried_h, kKind == Kind::Gru && !g.is_last ? g.wide_carry : nullptr);
    Block recurrent[Units::kTakesParts ? kGates : 1];
    int part = 0;
    NEAROPS_UNROLL
    for (Block& block : recurrent) {
      const bool counts = !cut && part < g.recurrent_parts;
      block = units_.load(counts ? g.recurrent_h : nullptr, in_state_ + part++ * p_.batch * p_.units);
    }
    Block h = units_.load(g.h, in_state_);
    Block c = load_carried(g.c, kKind == Kind::Lstm && !g.is_last ? g.wide_carry : nullptr);
    Block input[kGates];
    Block hidden[kGates];
    for_each_value([&](int i, auto in, const auto& bias) {
      // Summed gates have no hidden part. It was read all the same, since a branch would hold up the loads.
      NEAROPS_UNROLL
      for (int k = 0; k < kGates; ++k) in.hidden[k] = has_hidden() ? in.hidden[k] : V{};
      CellOutput<V> carry{h[i] + carried[i], c[i]};
      NEAROPS_UNROLL
      for (const Block& block : recurrent) carry.h += block[i];
      const CellInput<kKind, V> grads = transition_.backward(in, bias, carry);
      NEAROPS_UNROLL
      for (int k = 0; k < kGates; ++k) {
        input[k][i] = grads.input[k];
        hidden[k][i] = grads.hidden[k];
      }
      h[i] = carry.h;
      c[i] = carry.c;
    });
    NEAROPS_UNROLL
    for (int k = 0; k < kGates; ++k) {
      units_.store(g.input, in_gates_ + k * p_.units, input[k]);
      units_.store(g.hidden, in_gates_ + k * p_.units, hidden[k]);
      add(k, input[k]);
      if (kKind == Kind::Gru) add(kGates + k, hidden[k]);
    }
    units_.store(g.old_h, in_state_, h);
    units_.store(g.old_c, in_state_, c);
    store_wide(g.wide_carry, kKind == Kind::Lstm ? c : h);
  }

 private:
  using V = typename Units::V;
  using Block = typename Units::Block;

  NEAROPS_HD bool has_hidden() const { return !kMaySum || p_.hidden; }

  NEAROPS_HD void store_summed_gates(bool reset) const {
    NEAROPS_UNROLL
    for (int k = 0; k < kGates; ++k) {
      Block summed;
      NEAROPS_UNROLL
      for (int i = 0; i < Units::kCount; ++i)
        summed[i] = summed_gate(in_.input[k][i], in_.hidden[k][i], reset);
      units_.store(p_.summed, in_gates_ + k * p_.units, summed);
    }
  }

  NEAROPS_HD Block load_carried(const void* array, const float* wide) const {
    if constexpr (Units::kHasWide) {
      if (wide) return units_.load_wide(wide, in_state_);
    }
    return units_.load(array, in_state_);
  }

  NEAROPS_HD void store_wide([[maybe_unused]] float* wide, [[maybe_unused]] const Block& block) const {
    if constexpr (Units::kHasWide) {
      if (wide) units_.store_wide(wide, in_state_, block);
    }
  }

  // Calls f(i, what enters the cell, the hidden bias).
  template <class F>
  NEAROPS_HD void for_each_value(F f) const {
    NEAROPS_UNROLL
    for (int i = 0; i < Units::kCount; ++i) {
      CellInput<kKind, V> in;
      V bias[kGates];
      NEAROPS_UNROLL
      for (int k = 0; k < kGates; ++k) {
        in.input[k] = in_.input[k][i] + input_bias_[k][i];
        in.hidden[k] = in_.hidden[k][i];
        bias[k] = hidden_bias_[k][i];
      }
      in.state = in_.state[i];
      f(i, in, bias);
    }
  }

  const Step& p_;
  const Units units_;
  const int64_t row_, in_state_, in_gates_;
  const Transition<kKind, Units, V> transition_;
  CellInput<kKind, Block> in_;
  Block input_bias_[kGates];
  Block hidden_bias_[kGates];
};

}  // namespace nearops::rnn
