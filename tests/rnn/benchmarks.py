import copy

import torch
from torch import nn

from nearops import rnn
from nearops.rnn import reference
from tests.benchmarks.row import Row, Workload, compiled


def cell(name, gates):
    def make(device):
        batch, dtype = (8192, torch.bfloat16) if device == "cuda" else (256, torch.float32)
        shapes = [(batch, gates * 1024)] * 2 + [(batch, 1024)] + [(gates * 1024,)] * 2
        peers = {"compiled": compiled(getattr(reference, name))}
        if device == "cuda":
            fused = getattr(torch.ops.aten, f"_thnn_fused_{name}")
            peers["torch.nn"] = lambda: lambda *inputs: fused(*inputs)[:-1]
        return Workload(
            [torch.randn(shape, device=device, dtype=dtype) for shape in shapes],
            getattr(rnn, name),
            getattr(reference, name),
            peers,
        )

    return make


class Outputs(nn.Module):
    """A module's output alone. With resets, torch's takes a step at a time."""

    def __init__(self, module, reset):
        super().__init__()
        self.module, self.reset = module, reset

    def forward(self, x):
        if self.reset is None:
            return self.module(x)[0]
        if isinstance(self.module, rnn.LSTM):
            return self.module(x, reset=self.reset)[0]
        state, outputs = [x.new_zeros(x.shape[1:])] * 2, []
        for step, keep in zip(x, ~self.reset[..., None], strict=True):
            state = torch.lstm_cell(step, [part * keep for part in state], *self.module.parameters())
            outputs.append(state[0])
        return torch.stack(outputs)


def sequence(kind, steps, batch, units, dtype=torch.bfloat16, resets=0.0):
    def make(device):
        rows, options = (batch, {"device": device, "dtype": dtype}) if device == "cuda" else (2, {})
        reset = torch.rand(steps, rows, device=device) < resets if resets else None
        ours, theirs = (
            Outputs(getattr(library, kind)(units, units, **options), reset) for library in (rnn, nn)
        )
        theirs.load_state_dict(ours.state_dict())
        x = torch.randn(steps, rows, units, **options)
        peers = {"torch.nn": lambda: theirs}
        if device == "cuda" and dtype == torch.bfloat16 and not resets:
            peers["cuDNN float16"] = lambda: (copy.deepcopy(theirs).half(), [x.half()])
        limit = 3e-3 if device == "cuda" and dtype == torch.float32 else None  # TF32
        return Workload(
            [x],
            ours,
            copy.deepcopy(theirs).float(),
            peers,
            parameters=list(ours.parameters()),
            time_plain=False,
            limit=limit,
        )

    return make


# fmt: off
ROWS = [
    Row("C1", "lstm_cell, bfloat16, batch 8192, H 1024", cell("lstm_cell", 4), (0.075, 0.19), 0.062),
    Row("C2", "gru_cell, the same", cell("gru_cell", 3), (0.055, 0.16), 0.045),
    Row("N1a", "LSTM, bfloat16, T 512, batch 16, H 256", sequence("LSTM", 512, 16, 256), (0.6, 1.7), None,
        {"FlashRNN": (1.43, 4.69)}),
    Row("N1b", "GRU, the same", sequence("GRU", 512, 16, 256), (0.6, 1.7)),
    Row("N1c", "LSTM, the same in float32 with TF32", sequence("LSTM", 512, 16, 256, torch.float32),
        (1.3, 4.0), on_cpu=False),
    Row("N2", "LSTM, bfloat16, T 256, batch 64, H 512", sequence("LSTM", 256, 64, 512), (0.8, 2.3), None,
        {"FlashRNN": (2.21, 6.36)}),
    Row("N3", "LSTM, bfloat16, T 1024, batch 16, H 768", sequence("LSTM", 1024, 16, 768), (2.0, 6.0), None,
        {"FlashRNN": (4.81, 13.2)}),
    Row("N4", "LSTM, bfloat16, T 128, batch 128, H 256, 3% resets",
        sequence("LSTM", 128, 128, 256, resets=0.03), (0.25, 0.8)),
]
# fmt: on

SWEEP = [
    Row("N", f"{kind}, {dtype}, T 64, batch {batch}, H {units}", sequence(kind, 64, batch, units, dtype))
    for kind, batch, units, dtype in [
        *(("LSTM", 32, units, torch.float16) for units in (32, 64, 100, 128, 512, 1024, 2048)),
        ("LSTM", 1, 256, torch.float16),
        ("LSTM", 512, 256, torch.float16),
        ("LSTM", 1024, 512, torch.float16),
        ("GRU", 64, 1024, torch.float32),
        ("GRU", 32, 2048, torch.bfloat16),
    ]
]
