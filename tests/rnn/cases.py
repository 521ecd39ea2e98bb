import torch
from torch.func import functional_call

import nearops.rnn as package
from nearops.rnn import reference
from tests.contract.case import Bad, Case

PERSISTENT = {torch.float16: "persistent", torch.bfloat16: "persistent"}
IN_WARPS = PERSISTENT | {torch.float32: "persistent"}
RESIDENT = dict.fromkeys(PERSISTENT, "resident")
SLICED = dict.fromkeys(PERSISTENT, "sliced")
LONE_STEP = dict.fromkeys(PERSISTENT, "lone_step")
QUADS = dict.fromkeys(IN_WARPS, "quads")
RANDOM = torch.Generator().manual_seed(0)


def cells(name, batch, units, ibias=(), hbias=(), **flags):
    """A bias is None, or the sizes before its last."""
    for function, gates, state in [("lstm_cell", 4, "cx"), ("gru_cell", 3, "hx")]:
        inputs = {
            "input_gate": (batch, gates * units),
            "hidden_gate": (batch, gates * units),
            state: (batch, units),
        }
        batched = tuple(inputs)
        inputs |= {
            key: (*lead, gates * units)
            for key, lead in [("ibias", ibias), ("hbias", hbias)]
            if lead is not None
        }
        yield Case(
            f"{function}-{name}",
            getattr(package, function),
            getattr(reference, function),
            inputs,
            {},
            batched,
            autocast="state",
            keeps_state=("cpu", "cuda"),
            **flags,
        )


def norm_cells(name, batch, units, affine=True, **flags):
    gru = {"gates": (batch, 3 * units), "hx": (batch, units)}, dict.fromkeys(["weight", "bias"], (3 * units,))
    lstm = (
        {"input_gate": (batch, 4 * units), "hidden_gate": (batch, 4 * units), "cx": (batch, units)},
        dict.fromkeys(["input_weight", "hidden_weight", "bias"], (4 * units,))
        | dict.fromkeys(["cell_weight", "cell_bias"], (units,)),
    )
    for function, (rows, parameters) in {"layer_norm_gru_cell": gru, "layer_norm_lstm_cell": lstm}.items():
        yield Case(
            f"{function}-{name}",
            getattr(package, function),
            getattr(reference, function),
            rows | parameters if affine else rows,
            {} if affine else {**dict.fromkeys(parameters), "eps": 0.1},
            tuple(rows),
            paths={} if units % 4 else QUADS,
            autocast="state",
            keeps_state=("cpu", "cuda"),
            **flags,
        )


def by_steps(module, input, hx, reset=None, lengths=None, **weights):
    """The module's definition, with `weights` for its parameters."""
    states = [state.clone() for state in hx]
    lasts = []
    for layer in range(module.num_layers):
        outputs = []
        for way in ["", "_reverse"][: 1 + module.bidirectional]:
            w = {
                key: weights.get(f"{key}_l{layer}{way}")
                for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
            }
            state, steps = [x[len(lasts)] for x in states], {}
            for t in range(len(input))[:: -1 if way else 1]:
                old = [x if reset is None else torch.where(reset[t, :, None], 0, x) for x in state]
                product = old[0] @ w["weight_hh"].T
                product = product if reset is None else torch.where(reset[t, :, None], 0, product)
                arguments = (
                    input[t] @ w["weight_ih"].T,
                    product,
                    old[-1],
                    w["bias_ih"],
                    w["bias_hh"],
                )
                new = (
                    list(reference.lstm_cell(*arguments))
                    if len(old) == 2
                    else [reference.gru_cell(*arguments)]
                )
                new[0] = new[0] if w["weight_hr"] is None else new[0] @ w["weight_hr"].T
                live = (
                    torch.ones((), dtype=torch.bool, device=input.device)
                    if lengths is None
                    else (t < lengths)[:, None]
                )
                state, steps[t] = (
                    [torch.where(live, *pair) for pair in zip(new, state, strict=True)],
                    torch.where(live, new[0], 0),
                )
            outputs.append(torch.stack([steps[t] for t in range(len(input))]))
            lasts.append(state)
        input = torch.cat(outputs, -1)
    return input, *map(torch.stack, zip(*lasts, strict=True))


def sequences(
    name, steps, batch, units, reset=False, lengths=False, paths=PERSISTENT, flags=None, **arguments
):
    for kind in ["LSTM"] if "proj_size" in arguments else ["LSTM", "GRU"]:
        module = getattr(package, kind)(5, units, device="meta", **arguments)
        count = module.num_layers * (1 + module.bidirectional)
        inputs = {"input": (steps, batch, 5), "hx0": (count, batch, module.proj_size or units)}
        inputs |= {"hx1": (count, batch, units)} if kind == "LSTM" else {}
        inputs |= {"reset": torch.rand(steps, batch, generator=RANDOM) < 0.3} if reset else {}
        inputs |= {"lengths": torch.arange(batch, 0, -1) * 7 % (steps + 1)} if lengths else {}
        weights = {
            key: torch.randn(x.shape, generator=RANDOM) / x.shape[-1] ** 0.5
            for key, x in module.named_parameters()
        }

        def ours(input, hx0, hx1=None, reset=None, lengths=None, module=module, **weights):
            hx = hx0 if module.mode == "GRU" else (hx0, hx1)
            out, last = functional_call(module, weights, (input, hx), {"reset": reset, "lengths": lengths})
            return (out, last) if module.mode == "GRU" else (out, *last)

        def plain(input, hx0, hx1=None, module=module, **rest):
            return by_steps(module, input, [hx0] if hx1 is None else [hx0, hx1], **rest)

        yield Case(
            f"{kind}-{name}",
            ours,
            plain,
            inputs | weights,
            paths=paths,
            parameters=tuple(weights),
            autocast="state",
            keeps_state=("cpu",),
            **(flags or {}),
        )


THOROUGH, LARGE, HOPPER = {"thorough": True}, {"large": True}, {"on_hopper": True}

CASES = [
    *sequences("tiny", 3, 2, 3, reset=True, paths=IN_WARPS, flags=THOROUGH),
    *sequences(
        "tiny-projected",
        3,
        3,
        3,
        lengths=True,
        paths=IN_WARPS,
        flags=THOROUGH,
        bidirectional=True,
        proj_size=2,
        bias=False,
    ),
    *sequences("resets", 9, 11, 136, reset=True, lengths=True, num_layers=2, flags=LARGE),
    *sequences("both-ways", 6, 5, 72, lengths=True, bidirectional=True),
    *sequences("resets-in-a-block", 5, 3, 104, reset=True, lengths=True),
    *sequences("projected", 5, 3, 80, reset=True, proj_size=8),
    *sequences("two-tiles-of-rows", 4, 43, 264),
    *sequences("many-rows", 4, 1901, 72, reset=True, lengths=True, paths=RESIDENT, flags=LARGE),
    *sequences("many-rows-both-ways", 3, 551, 128, paths=RESIDENT, bidirectional=True),
    *sequences("most-rows", 4, 1601, 136, reset=True, lengths=True, paths=SLICED),
    *sequences("most-rows-both-ways", 3, 451, 136, lengths=True, paths=SLICED, bidirectional=True),
    *sequences("several-turns", 4, 37, 768, bias=False, flags=HOPPER),
    *sequences("several-turns-with-resets", 4, 37, 712, reset=True, lengths=True, flags=HOPPER),
    *sequences("padded", 9, 3, 69, reset=True),
    *sequences("one-step", 1, 2, 72, paths=LONE_STEP),
    *sequences("one-odd-step", 1, 19, 77, reset=True, lengths=True, paths=LONE_STEP),
    *sequences("one-step-both-ways", 1, 3, 70, paths=LONE_STEP, bidirectional=True, num_layers=2),
    *sequences("a-whole-warp", 8, 5, 32, lengths=True, paths=IN_WARPS, bidirectional=True),
    *sequences("part-of-a-warp", 7, 4, 21, reset=True, lengths=True, paths=IN_WARPS),
    *sequences("four-warps", 8, 5, 64, lengths=True, paths=IN_WARPS, bidirectional=True),
    *sequences("part-of-four-warps", 7, 4, 37, reset=True, lengths=True, paths=IN_WARPS),
    *cells("tiny", 3, 5, ibias=(1,), thorough=True),
    *cells("packed", 19, 72, large=True),
    *cells("one-bias", 4, 12, ibias=None),
    *cells("no-bias", 4, 12, ibias=None, hbias=None),
    *norm_cells("tiny", 3, 5, thorough=True),
    *norm_cells("bare", 9, 16, affine=False),
    *norm_cells("wide", 21, 603, large=True),
    *norm_cells("wide-in-quads", 21, 604, large=True),
]

BAD = [
    Bad("layer_norm_gru_cell-tiny", {"weight": torch.ones(5)}, ValueError, r"weight must have shape \(15,\)"),
    Bad("layer_norm_gru_cell-tiny", {"eps": -1}, ValueError, "eps must be at least 0"),
    Bad("layer_norm_lstm_cell-tiny", {"hidden_gate": None}, TypeError, "hidden_gate must be a tensor"),
    Bad("layer_norm_lstm_cell-tiny", {"cell_bias": torch.ones(20)}, ValueError, "cell_bias must have shape"),
    Bad(
        "lstm_cell-tiny",
        {"input_gate": torch.ones(3, 15)},
        ValueError,
        r"input_gate must have shape \(3, 20\)",
    ),
    Bad(
        "gru_cell-tiny",
        {"hidden_gate": torch.ones(3, 20)},
        ValueError,
        r"hidden_gate must have shape \(3, 15\)",
    ),
    Bad("gru_cell-tiny", {"hbias": torch.ones(3, 15)}, ValueError, "hbias must have shape"),
    Bad("LSTM-both-ways", {"reset": torch.zeros(6, 5).bool()}, ValueError, "reset needs.*one direction"),
    Bad("LSTM-both-ways", {"lengths": torch.ones(4).long()}, ValueError, "lengths must have shape"),
    Bad(
        "LSTM-both-ways",
        {"lengths": [1, 2, 2.5, 3, 3]},
        ValueError,
        "lengths must hold whole numbers, got 2.5",
    ),
    Bad("GRU-tiny", {"reset": [[0, 1], [2, 0], [0, 0]]}, ValueError, "reset must hold bools.*got 2"),
    Bad("GRU-tiny", {"reset": torch.zeros(2, 3).bool()}, ValueError, "reset must have shape"),
    Bad("GRU-tiny", {"input": torch.ones(3, 2, 4)}, ValueError, "input must have.*input_size = 5"),
    Bad("LSTM-tiny", {"hx1": torch.ones(1, 3, 3)}, ValueError, r"hx\[1\] must have shape"),
]
