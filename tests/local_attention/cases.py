import torch

import nearops.local_attention as package
from nearops.local_attention import reference
from tests.contract.case import Bad, Case

FILL = -10000.0
TILED = dict.fromkeys([torch.float32, torch.float16, torch.bfloat16], "tiled")
TUNED = {**TILED, torch.float16: "tensor_core", torch.bfloat16: "tensor_core"}
SHIFTED = {**TUNED, torch.float32: "general"}


def bilinear(name, fine, kh, kw, causal=False, coarse=None, paths=TUNED, **flags):
    options = {"kH": kh, "kW": kw, "casual_mask": causal}
    taps = (fine[0], *fine[2:], kh * kw // 2 + 1 if causal else kh * kw)
    for function, inputs in [
        ("f_similar", {"x_ori": fine, "x_loc": coarse or fine}),
        ("f_weighting", {"x_ori": coarse or fine, "x_weight": taps}),
    ]:
        functions = getattr(package, function), getattr(reference, function)
        yield Case(
            f"{function}-{name}", *functions, inputs, options, tuple(inputs), paths=paths, fill=FILL, **flags
        )


def fused(
    name,
    query,
    size,
    key=None,
    value_depth=None,
    bias=None,
    paths=TUNED,
    thorough=False,
    large=False,
    **options,
):
    key = key or query
    inputs = {"query": query, "key": key, "value": (*key[:4], value_depth or key[4])}
    if bias:
        inputs["bias"] = (query[3], *bias)
    functions = package.local_attention, reference.local_attention
    options = {"kernel_size": size, "return_lse": True, **options}
    batched = ("query", "key", "value")
    return Case(
        f"fused-{name}",
        *functions,
        inputs,
        options,
        batched,
        paths=paths,
        thorough=thorough,
        large=large,
        **({"logit_terms": ("bias",), "summed": ("value",)} if bias else {}),
    )


def merged(name, shape, count, **flags):
    def adapt(function):
        def call(**given):
            outputs, lses = ([given[f"{kind}{i}"] for i in range(count)] for kind in ("outputs", "lses"))
            return function(outputs, lses, return_lse=True)

        return call

    inputs = {f"outputs{i}": shape for i in range(count)} | {f"lses{i}": shape[:-1] for i in range(count)}
    functions = adapt(package.merge_attention), adapt(reference.merge_attention)
    names = tuple(inputs)
    return Case(
        f"merge-{name}",
        *functions,
        inputs,
        {},
        names,
        summed=names[:count],
        logit_terms=names[count:],
        **flags,
    )


CASES = [
    fused("tiny", (2, 4, 5, 2, 3), (3, 2), bias=(3, 2), value_depth=2, thorough=True),
    fused("tiny-shared", (4, 4, 6, 2, 2), 3, key=(2, 2, 3, 1, 2), causal=True, border="zero", thorough=True),
    fused(
        "tiny-shift",
        (2, 6, 5, 1, 2),
        (2, 3),
        dilation=(2, 1),
        border="shift",
        bias=(3, 5),
        paths=SHIFTED,
        thorough=True,
    ),
    fused("plain", (2, 19, 21, 2, 32), 7, large=True),
    fused("aligned-rows", (1, 10, 68, 2, 20), 11),
    fused("odd-heads-bias", (2, 13, 18, 3, 16), (5, 7), bias=(5, 7)),
    fused("wide", (1, 22, 37, 1, 64), 13, bias=(13, 13)),
    fused("small-pieces", (1, 4, 9, 1, 8), 13, bias=(13, 13)),
    fused("two-groups-of-patches", (1, 9, 40, 1, 24), (3, 27), value_depth=40),
    fused("deep", (1, 9, 11, 2, 128), (4, 6), border="zero", bias=(4, 6)),
    fused("too-deep", (1, 5, 6, 1, 136), 3, value_depth=150, paths=TILED),
    fused("deeper-than-a-warp", (1, 4, 5, 1, 264), 3, value_depth=300, border="shift", bias=(5, 5), paths={}),
    fused("shift", (1, 23, 26, 2, 32), (7, 9), border="shift", paths=SHIFTED),
    fused(
        "shift-bias", (1, 21, 19, 3, 16), (5, 4), dilation=(2, 1), border="shift", bias=(9, 7), paths=SHIFTED
    ),
    fused("shift-coarse", (1, 18, 20, 1, 16), 5, key=(1, 6, 10, 1, 16), border="shift", paths=SHIFTED),
    fused("dilated", (1, 21, 35, 2, 32), 5, dilation=(2, 3), border="zero"),
    fused("small-map-large-dilation", (2, 3, 7, 2, 16), 3, dilation=5, bias=(3, 3)),
    fused("causal", (2, 17, 20, 1, 64), (9, 5), causal=True),
    fused("causal-uneven-pieces", (1, 12, 35, 1, 16), (17, 15), causal=True, bias=(17, 15)),
    fused("causal-bias", (1, 12, 13, 2, 16), (5, 7), causal=True, bias=(5, 7), border="zero"),
    fused("coarse-grouped", (4, 18, 20, 4, 16), 5, key=(2, 6, 10, 2, 16), causal=True),
    fused("grouped-bias", (2, 9, 10, 6, 16), 3, key=(1, 9, 10, 2, 16), bias=(3, 3)),
    fused(
        "coarse-dilated-bias",
        (1, 12, 15, 2, 8),
        3,
        key=(1, 6, 5, 2, 8),
        dilation=2,
        bias=(3, 3),
        paths=TILED,
    ),
    fused("larger-than-image", (1, 3, 4, 2, 8), (9, 11), scale=0.7),
    fused("negative-scale", (1, 6, 7, 1, 8), 3, scale=-0.4, paths=TILED),
    *bilinear("tiny", (4, 3, 4, 6), 3, 3, causal=True, coarse=(2, 3, 2, 3), thorough=True),
    *bilinear("plain", (2, 40, 19, 37), 5, 5, large=True),
    *bilinear("even", (1, 7, 9, 5), 4, 2),
    *bilinear("two-pieces", (1, 17, 20, 18), 11, 11),
    *bilinear("wide", (1, 8, 12, 35), 6, 21),
    *bilinear("causal-uneven-pieces", (1, 70, 11, 9), 19, 17, causal=True),
    *bilinear("causal-coarse", (4, 16, 27, 36), 9, 7, causal=True, coarse=(2, 16, 9, 18)),
    *bilinear("larger-than-image", (1, 2, 3, 4), 7, 9),
    *bilinear("one-tap", (2, 3, 5, 4), 1, 1),
    *bilinear("aligned-rows", (1, 23, 10, 72), 11, 11),
    *bilinear("aligned-rows-wide", (1, 19, 9, 40), 21, 21),
    *bilinear("deep", (1, 200, 7, 10), 3, 5),
    *bilinear("too-deep", (1, 260, 5, 6), 3, 3, paths=TILED),
    *bilinear("deep-prime", (1, 131, 5, 6), 3, 3),
    *bilinear("deep-shared", (4, 96, 6, 8), 3, 13, causal=True, coarse=(2, 96, 3, 4)),
    *bilinear("very-wide", (1, 2, 2, 50), 1, 99),
    merged("tiny", (2, 3, 2, 5), 2, thorough=True),
    merged("three", (2, 5, 7, 2, 72), 3),
    merged("plain", (2, 5, 7, 2, 64), 2, large=True),
]

BAD = [
    Bad("f_similar-even", {"casual_mask": True}, ValueError, "casual_mask needs.*4x2"),
    Bad("f_similar-even", {"kH": 0}, ValueError, "kH must be at least 1, got 0"),
    Bad("f_similar-even", {"kW": 2.0}, TypeError, "kW must be an integer"),
    Bad("f_similar-even", {"x_loc": torch.ones(1, 6, 9, 5)}, ValueError, "x_loc.*7 channels, got 6"),
    Bad("f_similar-even", {"x_loc": torch.ones(1, 7, 4, 5)}, ValueError, "x_loc's height.*9, got 4"),
    Bad("f_similar-even", {"x_loc": torch.ones(2, 7, 9, 5)}, ValueError, "x_loc's batch"),
    Bad("f_similar-even", {"x_ori": torch.ones(7, 9, 5)}, ValueError, "x_ori must have shape"),
    Bad("f_similar-even", {"x_loc": torch.ones(1, 7, 9, 5).double()}, TypeError, "x_loc.*dtype"),
    Bad("f_weighting-even", {"x_weight": torch.ones(1, 9, 5, 9)}, ValueError, "x_weight.*8 taps, got 9"),
    Bad("f_weighting-even", {"x_weight": torch.ones(1, 9, 7, 8)}, ValueError, "x_ori's width"),
    Bad("fused-tiny", {"border": "wrap"}, ValueError, "border must be one of"),
    Bad("fused-tiny", {"kernel_size": (3, 2, 1)}, ValueError, "kernel_size must be an integer or a pair"),
    Bad("fused-tiny", {"dilation": 0}, ValueError, "dilation must be at least 1"),
    Bad("fused-tiny", {"dilation": 2**40}, ValueError, "dilation must be in"),
    Bad("fused-tiny", {"causal": (False, False)}, TypeError, "causal must be True or False"),
    Bad("fused-tiny", {"causal": True}, ValueError, "causal needs"),
    Bad("fused-tiny", {"bias": torch.ones(2, 2, 3)}, ValueError, r"bias must have shape \(2, 3, 2\)"),
    Bad("fused-tiny", {"key": torch.ones(2, 4, 5, 3, 3)}, ValueError, "key's heads"),
    Bad("fused-tiny", {"key": torch.ones(2, 4, 5, 2, 4)}, ValueError, "key and query.*D"),
    Bad("fused-tiny", {"value": torch.ones(2, 4, 4, 2, 3)}, ValueError, "value must have shape"),
    Bad("fused-tiny", {"scale": torch.ones((), requires_grad=True)}, TypeError, "scale must be a constant"),
    Bad("fused-tiny-shift", {"dilation": 2}, ValueError, "kernel_size . dilation within.*6x5"),
    Bad("fused-tiny-shared", {"border": "shift"}, ValueError, "cannot be causal"),
    Bad("merge-tiny", {"lses1": torch.ones(2, 3)}, ValueError, r"lses\[1\] must have shape"),
]
