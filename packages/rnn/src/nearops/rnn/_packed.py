"""A `PackedSequence` as a few padded blocks of steps, so that one long sequence does not pad the rest."""

import itertools

import torch
from torch import Tensor

from . import _direction
from ._settings import Weights

_FREE_PADDING = 1024
"""The rows of padding that cost less than another block."""


class Blocks:
    """Cuts the steps wherever a block would otherwise be more than half padding."""

    def __init__(self, batch_sizes: Tensor, device: torch.device) -> None:
        sizes: list[int] = batch_sizes.tolist()
        cuts, excess = [0], 0
        for step, size in enumerate(sizes):
            excess += sizes[cuts[-1]] - 2 * size
            if excess > _FREE_PADDING:
                cuts.append(step)
                excess = -size
        spans = [slice(*pair) for pair in itertools.pairwise([*cuts, len(sizes)])]
        self.rows = [sum(sizes[span]) for span in spans]
        idle = [torch.arange(sizes[span.start]) >= batch_sizes[span, None] for span in spans]
        self.places = [(~flags).flatten().nonzero()[:, 0].to(device) for flags in idle]
        self.idle = [flags.to(device) for flags in idle]

    def run(
        self, weights: Weights, data: Tensor, states: list[Tensor], reverse: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Run one layer one way, from packed rows to packed rows."""
        outputs, way = [], -1 if reverse else 1
        for rows, places, idle in list(zip(data.split(self.rows), self.places, self.idle, strict=True))[
            ::way
        ]:
            batch = idle.shape[1]
            x = (
                rows.new_zeros(idle.numel(), rows.shape[1])
                .index_copy(0, places, rows)
                .unflatten(0, idle.shape)
            )
            out, lasts = _direction.run(weights, x, [state[:batch] for state in states], idle, None, reverse)
            states = [torch.cat([last, state[batch:]]) for last, state in zip(lasts, states, strict=True)]
            outputs.append(out.flatten(0, 1).index_select(0, places))
        return torch.cat(outputs[::way]), states
