import copy
import random
import statistics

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


def norm_cell(name, batch, units):
    def make(device):
        rows = batch if device == "cuda" else 256
        if name == "layer_norm_gru_cell":
            shapes = [(rows, 3 * units), (rows, units), *[(3 * units,)] * 2]
        else:
            shapes = [*[(rows, 4 * units)] * 2, (rows, units), *[(4 * units,)] * 3, *[(units,)] * 2]
        inputs, plain = [torch.randn(shape, device=device) for shape in shapes], getattr(reference, name)
        return Workload(inputs, getattr(rnn, name), plain, {"compiled": compiled(plain)})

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
        state, outputs = [x.new_zeros(x.shape[1], self.module.hidden_size)] * 2, []
        for step, keep in zip(x, ~self.reset[..., None], strict=True):
            state = torch.lstm_cell(step, [part * keep for part in state], *self.module.parameters())
            outputs.append(state[0])
        return torch.stack(outputs)


class Triton(nn.Module):
    """TorchRL's LSTM kernel, alone and in its own layout, with every product in TF32."""

    def __init__(self, module, reset):
        from torchrl.modules.tensordict_module._rnn_triton import lstm_triton

        super().__init__()
        self.module, self.reset, self.run = module, reset.T.contiguous(), lstm_triton
        self.zeros = module.weight_hh_l0.new_zeros(*self.reset.shape, module.hidden_size)

    def forward(self, x):
        torch.backends.cuda.matmul.allow_tf32 = True  # for the backward pass too: run_row() puts it back
        return self.run(
            x, self.zeros, self.zeros, *self.module.parameters(), self.reset, input_precision="tf32"
        )[0]


def sequence(kind, steps, batch, units, dtype=torch.bfloat16, resets=0.0, inputs=None, **layers):
    def make(device):
        rows, options = (
            (batch, {"device": device, "dtype": dtype}) if device == "cuda" else (min(batch, 2), {})
        )
        reset = torch.rand(steps, rows, device=device) < resets if resets else None
        ours, theirs = (
            Outputs(getattr(library, kind)(inputs or units, units, **layers, **options), reset)
            for library in (rnn, nn)
        )
        theirs.load_state_dict(ours.state_dict())
        x = torch.randn(steps, rows, inputs or units, **options)
        peers = {"torch.nn": lambda: theirs}
        if resets:
            peers["torch.nn, no resets"] = lambda: Outputs(theirs.module, None)
            if device == "cuda" and dtype == torch.float32:
                peers["TorchRL"] = lambda: (Triton(theirs.module, reset), [x.transpose(0, 1).contiguous()])
        elif device == "cuda" and dtype == torch.bfloat16:
            peers["cuDNN float16"] = lambda: (copy.deepcopy(theirs).half(), [x.half()])
        limit = 3e-3 if device == "cuda" and dtype == torch.float32 else None  # TF32
        return Workload(
            [x],
            ours,
            copy.deepcopy(theirs).float(),
            peers,
            batched=(0,) if steps * rows > 2**19 else (),  # or else the check could fill the card
            batch_axis=1,
            parameters=list(ours.parameters()),
            time_plain=False,
            limit=limit,
        )

    return make


def random_rows(seed, count=24):
    """Sizes are uniform in their logarithms. A shape of more than 2^28 outputs is drawn again."""
    draw, rows = random.Random(seed), []
    while len(rows) < count:
        spans = (1, 2000), (1, 8192), (32, 2048), (8, 1024)
        steps, batch, units, inputs = (round(low * (high / low) ** draw.random()) for low, high in spans)
        kind, dtype = (
            draw.choice(["LSTM", "GRU"]),
            draw.choice([torch.float32, torch.float16, torch.bfloat16]),
        )
        layers, ways = draw.choice([1, 1, 2, 3]), draw.choice([1, 2])
        if steps * batch * units * layers * ways <= 2**28:
            words = f"{kind}, {dtype}, T {steps}, batch {batch}, {inputs} inputs, H {units}"
            words += f", {layers} layers" * (layers > 1) + ", two directions" * (ways == 2)
            options = {"inputs": inputs, "num_layers": layers, "bidirectional": ways == 2}
            rows.append(Row(f"N-{len(rows)}", words, sequence(kind, steps, batch, units, dtype, **options)))
    return rows


def speedups(result):
    """Over the quicker of cuDNN's forms, for each pass."""
    peers = zip(*(peer["ms"] for peer in result["peers"].values()), strict=True)
    return [min(theirs) / ours for theirs, ours in zip(peers, result["ours"]["ms"], strict=True)]


def summary(results):
    passes = list(zip(*map(speedups, results), strict=True))
    median, least = (" / ".join(f"{f(found):.2f}" for found in passes) for f in (statistics.median, min))
    return f"speed of {len(results)} RNNs over cuDNN: median {median} (bound 2), least {least} (bound 0.95)"


# fmt: off
ROWS = [
    Row("C1", "lstm_cell, bfloat16, batch 8192, H 1024", cell("lstm_cell", 4), (0.075, 0.19), 0.062),
    Row("C2", "gru_cell, the same", cell("gru_cell", 3), (0.055, 0.16), 0.045),
    Row("C3", "layer_norm_gru_cell, float32, batch 1024, H 4096",
        norm_cell("layer_norm_gru_cell", 1024, 4096), (0.045, 0.13)),
    Row("C4", "layer_norm_lstm_cell, float32, batch 4096, H 1024",
        norm_cell("layer_norm_lstm_cell", 4096, 1024), (0.085, 0.26)),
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
    Row("N5", "LSTM, float32, T 24, batch 1024, 235 inputs, H 256, 2% resets",
        sequence("LSTM", 24, 1024, 256, torch.float32, 0.02, 235), (0.28, 0.85)),
    Row("N6", "LSTM, two directions, float16, T 250, batch 1032, 64 inputs, H 128",
        sequence("LSTM", 250, 1032, 128, torch.float16, inputs=64, bidirectional=True), (0.9, 3.5)),
    Row("N7", "LSTM, two directions, float16, T 41, batch 2072, 128 inputs, H 256",
        sequence("LSTM", 41, 2072, 256, torch.float16, inputs=128, bidirectional=True), (0.7, 2.2)),
    Row("N8", "LSTM, 2 layers, float32, T 100, batch 32, H 640",
        sequence("LSTM", 100, 32, 640, torch.float32, num_layers=2), (0.9, 2.8)),
    Row("N9", "LSTM, float16, T 1667, batch 512, H 384", sequence("LSTM", 1667, 512, 384, torch.float16),
        (6.5,)),
    Row("N10", "N8 with one step", sequence("LSTM", 1, 32, 640, torch.float32, num_layers=2), (0.028,)),
    Row("N11", "LSTM, 4 layers, two directions, float32, T 589, batch 32, 60 inputs, H 128",
        sequence("LSTM", 589, 32, 128, torch.float32, inputs=60, num_layers=4, bidirectional=True),
        (2.9, 8.5)),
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
