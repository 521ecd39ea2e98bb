"""The sequence modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from . import _checks, _ops
from ._runtime import checks
from ._runtime.checks import TensorLike

_ARGUMENTS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")


def _uses_tf32(x: Tensor) -> bool:
    """Tell whether products of this tensor may round to TF32."""
    return x.is_cuda and x.dtype == torch.float32 and _allows_tf32()


def _allows_tf32() -> bool:
    """Read the switch that torch's own recurrent modules obey. A compiled graph is guarded on it."""
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.rnn.fp32_precision == "tf32")


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _uses_tf32(x):
        return F.linear(x, weight, bias)
    out: Tensor = _ops.tf32_product(x.flatten(0, 1), weight.T).unflatten(0, x.shape[:2])
    return out if bias is None else out + bias


def _sequence(
    run: Callable[..., Any], gates: Tensor, weight: Tensor, bias: Any, h: Tensor, c: Any, *flags: Any
) -> tuple[Tensor, Tensor, Any]:
    """Run the operator, with units that stay zero added if that lets the persistent kernel take it."""
    units, tf32 = h.shape[1], _uses_tf32(gates)
    persistent = tf32 or (gates.is_cuda and gates.element_size() == 2)
    extra = -units % (16 // gates.element_size()) if persistent and 32 < units < 1024 else 0
    if not extra:
        out, h, c = run(gates, weight, bias, h, c, *flags, tf32)[:3]
        return out, h, c

    def widen(x: Tensor | None) -> Any:
        return None if x is None else F.pad(x.unflatten(-1, (-1, units)), (0, extra)).flatten(-2)

    weight = widen(widen(weight).T).T
    out, h, last_c = run(widen(gates), weight, widen(bias), widen(h), widen(c), *flags, tf32)[:3]
    return out[..., :units].contiguous(), h[:, :units], None if c is None else last_c[:, :units]


def _autocast_states(states: list[Tensor]) -> list[Tensor]:
    """Give the states in the dtype that the recurrence runs in.

    Under autocast, torch.nn keeps a float32 state on the CPU, and lowers it for cuDNN.
    """
    if not checks.under_autocast(states[0]):
        return states
    if states[0].is_cpu and any(state.dtype == torch.float32 for state in states):
        return [state.float() for state in states]
    return [checks.floating("hx", state) for state in states]


# Not a subclass of nn.LSTM or nn.GRU, whose instances torch.compile refuses.
class _Recurrent(nn.RNNBase):
    weight_ih_l0: Tensor

    def __init__(self, mode: str, *args: Any, **kwargs: Any) -> None:
        positional, keywords = _checks.constructor_flags(_ARGUMENTS, args, kwargs)
        super().__init__(mode, *positional, **keywords)

    def flatten_parameters(self) -> None:
        """Do nothing: the weights need no special layout."""

    def _weight(self, name: str, dtype: torch.dtype) -> Any:
        value = getattr(self, name, None)
        if value is not None and checks.under_autocast(value):
            return value.to(dtype)
        return value

    def _direction(
        self, x: Tensor, suffix: str, states: list[Tensor], idle: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Run one layer one way. It gives h at every step, and the last states."""
        dtype, reverse = states[0].dtype, suffix.endswith("reverse")
        input_bias, bias, weight, projection = (
            self._weight(f"{name}{suffix}", dtype)
            for name in ("bias_ih", "bias_hh", "weight_hh", "weight_hr")
        )
        if self.mode == "LSTM" and bias is not None:  # one sum then gives both gradients
            both = input_bias + bias  # added by whichever kernel does so for nothing
            input_bias, bias = (None, both) if _uses_tf32(x) else (both, None)
        gates = _linear(x, getattr(self, f"weight_ih{suffix}"), input_bias)
        if gates.dtype == dtype:
            return self._recur(gates, weight, bias, projection, states, idle, reset, reverse)
        with torch.autocast(x.device.type, enabled=False):
            return self._recur(gates.to(dtype), weight, bias, projection, states, idle, reset, reverse)

    @staticmethod
    def _recur(
        gates: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        projection: Tensor | None,
        states: list[Tensor],
        idle: Tensor | None,
        reset: Tensor | None,
        reverse: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        """Do the rest of `_direction`, from the input's gates."""
        h, c = states if len(states) == 2 else (states[0], None)
        if projection is not None:
            # The projection folds into the weights. The first h is not its product, so that enters the gates.
            first = _ops.first_steps(gates, idle, reverse)
            folded = weight @ projection
            # A NaN in the projection must reach the later steps only.
            spoiled = (0 * folded.detach()).sum(1, dtype=folded.dtype)
            h = h if reset is None else h.masked_fill((first & reset).any(0)[:, None], 0)
            entering = torch.where(first[..., None], F.linear(h, weight), spoiled)
            gates = gates + (entering if reset is None else entering.masked_fill(reset[..., None], 0))
            weight, h = folded.nan_to_num(0, 0, 0), torch.zeros_like(states[1])
        run = _ops.sequence if projection is None else _ops.sequence_from_nothing
        out, h, c = _sequence(run, gates, weight, bias, h, c, idle, reset, reverse)
        if projection is not None:
            out, h = (
                F.linear(out, projection),
                torch.where(first.any(0)[:, None], F.linear(h, projection), states[0]),
            )
        return out, [h, c][: len(states)]

    def _layers(
        self, x: Tensor, states: list[Tensor], reset: Tensor | None, lengths: Any
    ) -> tuple[Tensor, list[Tensor]]:
        """Run everything on `(T, B, input_size)`."""
        if x.shape[0] == 0:
            raise ValueError(f"input must have at least one step, got {tuple(x.shape)}")
        idle, states = None, _autocast_states(states)
        if lengths is not None:
            steps = torch.arange(x.shape[0], device=x.device)
            idle = steps[:, None] >= _checks.lengths(lengths, x.shape[0], x.shape[1]).to(x.device)
            x, reset = x.masked_fill(idle[..., None], 0), None if reset is None else reset & ~idle
        finals: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer > 0 and self.dropout else x
            x, outputs = checks.floating("input", x), []
            for way in ("", "_reverse")[: 1 + self.bidirectional]:
                out, last = self._direction(
                    x, f"_l{layer}{way}", [state[len(finals)] for state in states], idle, reset
                )
                outputs.append(out)
                finals.append(last)
            x = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
            x = x if idle is None else x.masked_fill(idle[..., None], 0)
        if x.requires_grad and not (self.bidirectional or self.proj_size or idle is not None):
            x = x.clone()  # the backward pass needs the operator's own, and the caller may edit this one
        return x, [torch.stack([last[i] for last in finals]) for i in range(len(states))]

    def _states(self, hx: Any, batch: tuple[int, ...], input: Tensor) -> list[Tensor]:
        sizes = [self.proj_size or self.hidden_size, self.hidden_size][: 2 if self.mode == "LSTM" else 1]
        return _checks.states(
            hx, [(self.num_layers * (1 + self.bidirectional), *batch, size) for size in sizes], input
        )

    def _run_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, list[Tensor]]:
        data = _checks.features(input.data, (2,), self.input_size, self.weight_ih_l0)
        x, lengths = pad_packed_sequence(
            PackedSequence(data, input.batch_sizes)
        )  # longest first, as it is packed
        states = self._states(hx, (x.shape[1],), x)
        if input.sorted_indices is not None:
            states = [state[:, input.sorted_indices] for state in states]
        out, states = self._layers(x, states, None, lengths)
        if input.unsorted_indices is not None:
            states = [state[:, input.unsorted_indices] for state in states]
        return PackedSequence(pack_padded_sequence(out, lengths).data, *input[1:]), states

    def _run(self, input: Any, hx: Any, reset: Any, lengths: Any) -> tuple[Any, list[Tensor]]:
        if isinstance(input, PackedSequence):
            if reset is not None or lengths is not None:
                raise ValueError("reset and lengths need a padded input, got a PackedSequence")
            return self._run_packed(input, hx)
        input = _checks.features(input, (2, 3), self.input_size, self.weight_ih_l0)
        if reset is not None:
            if self.bidirectional:
                raise ValueError("reset needs a module of one direction, got a bidirectional one")
            reset = _checks.reset(reset, input)

        def time_first(x: Tensor) -> Tensor:
            return x.unsqueeze(1) if input.dim() == 2 else x.transpose(0, 1) if self.batch_first else x

        x, reset = time_first(input), None if reset is None else time_first(reset)
        if input.dim() == 3:
            out, states = self._layers(x, self._states(hx, (x.shape[1],), x), reset, lengths)
            return time_first(out), states
        out, states = self._layers(
            x, [state.unsqueeze(1) for state in self._states(hx, (), x)], reset, lengths
        )
        return out.squeeze(1), [state.squeeze(1) for state in states]


class LSTM(_Recurrent):
    """`torch.nn.LSTM`, with its arguments and state dict, plus `reset` and `lengths`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        reset: TensorLike | None = None,
        lengths: TensorLike | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """Run the sequence.

        Args:
            input: As for `torch.nn.LSTM`.
            hx: As for `torch.nn.LSTM`.
            reset: Bools, or zeros and ones, shaped like `input` without its last axis. Where it is true, the
                state entering that step is zero in every layer. One direction only.
            lengths: `(B,)` whole numbers, on any device. The result is that of packing, and padding again
                with zeros.

        Returns:
            The output, and the last `(h, c)`.
        """
        out, (h, c) = self._run(input, hx, reset, lengths)
        return out, (h, c)


class GRU(_Recurrent):
    """`torch.nn.GRU`, with its arguments and state dict, plus `reset` and `lengths`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)
        if self.proj_size:
            raise ValueError(f"proj_size is for the LSTM only, got {self.proj_size}")

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        reset: TensorLike | None = None,
        lengths: TensorLike | None = None,
    ) -> tuple[Any, Tensor]:
        """Run the sequence, as `LSTM.forward` does. It gives the output and the last state."""
        out, (h,) = self._run(input, hx, reset, lengths)
        return out, h
