import functools
import math

import torch

import nearops.local_attention as package
from nearops.local_attention import reference
from tests.contract.case import Bad, Case

FILL = -10000.0
TILED = dict.fromkeys([torch.float32, torch.float16, torch.bfloat16], "tiled")
TUNED = {**TILED, torch.float16: "tensor_core", torch.bfloat16: "tensor_core"}
STREAMED = {**TILED, torch.float16: "streamed", torch.bfloat16: "streamed"}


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


def per_axis(option, rank):
    return tuple(option) if isinstance(option, (tuple, list)) else (option,) * rank


def bias_sizes(rank, size, stride=1, border="mask", **_):
    axes = zip(*(per_axis(option, rank) for option in (size, stride, border)), strict=True)
    return [k if name == "causal" or (name != "shift" and s == 1) else 2 * k - 1 for k, s, name in axes]


def padding(shape):
    """A key mask with scattered holes, and a last batch that is nearly all padding."""
    mask = torch.arange(math.prod(shape)).view(shape) ** 2 % 11 > 1
    mask[-1].view(-1)[2:] &= len(mask) == 1
    return mask


def fused(
    name,
    query,
    size,
    key=None,
    value_depth=None,
    bias=None,
    masked=False,
    extra=0,
    paths=TUNED,
    thorough=False,
    large=False,
    on_hopper=False,
    **options,
):
    key = key or query
    inputs = {"query": query, "key": key, "value": (*key[:-1], value_depth or key[-1])}
    if masked:
        inputs["key_mask"] = padding(key[:-2])
    if extra:
        inputs |= {f"extra_{name}": (key[0], extra, *inputs[name][-2:]) for name in ("key", "value")}
    batched = tuple(inputs)
    if bias:
        inputs["bias"] = (query[-2], *bias_sizes(len(query) - 3, size, **options))
    summed = ("value", "extra_value") if extra else ("value",)
    return Case(
        f"fused-{name}",
        package.local_attention,
        reference.local_attention,
        inputs,
        {"kernel_size": size, "return_lse": True, **options},
        batched,
        paths=paths,
        thorough=thorough,
        large=large,
        on_hopper=on_hopper,
        **({"logit_terms": ("bias",), "summed": summed} if bias else {}),
    )


def finite(function):
    """Scores of -inf would make every loss NaN. Their places still show, as zeros."""

    @functools.wraps(function)
    def call(*args, **keywords):
        scores = function(*args, **keywords)
        return scores.masked_fill(scores == -torch.inf, 0)

    return call


def two_steps(
    name, query, size, key=None, bias=False, scale=0.5, paths=TUNED, thorough=False, large=False, **options
):
    key, rank = key or query, len(query) - 3
    flags = {"paths": paths, "thorough": thorough, "large": large}
    inputs = {"query": query, "key": key} | (
        {"bias": (query[-2], *bias_sizes(rank, size, **options))} if bias else {}
    )
    options = {"kernel_size": size, **options}
    functions = finite(package.window_scores), finite(reference.window_scores)
    yield Case(f"scores-{name}", *functions, inputs, {"scale": scale, **options}, ("query", "key"), **flags)
    inputs = {"weights": (*query[:-1], math.prod(per_axis(size, rank))), "value": key}
    yield Case(
        f"sum-{name}", package.window_sum, reference.window_sum, inputs, options, tuple(inputs), **flags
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
    fused("tiny", (2, 4, 5, 2, 3), (3, 2), bias=True, value_depth=2, thorough=True),
    fused("tiny-shared", (4, 4, 6, 2, 2), 3, key=(2, 2, 3, 1, 2), causal=True, border="zero", thorough=True),
    fused(
        "tiny-shift",
        (2, 6, 5, 1, 2),
        (2, 3),
        dilation=(2, 1),
        border="shift",
        bias=True,
        thorough=True,
    ),
    fused("plain", (2, 19, 21, 2, 32), 7, large=True),
    fused("aligned-rows", (1, 10, 68, 2, 20), 11),
    fused("odd-heads-bias", (2, 13, 18, 3, 16), (5, 7), bias=True),
    fused("wide", (1, 22, 37, 1, 64), 13, bias=True),
    fused("small-pieces", (1, 4, 9, 1, 8), 13, bias=True),
    fused("two-groups-of-patches", (1, 9, 40, 1, 24), (3, 27), value_depth=40),
    fused("deep", (1, 9, 11, 2, 128), (4, 6), border="zero", bias=True),
    fused("too-deep", (1, 5, 6, 1, 136), 3, value_depth=150, paths=STREAMED, on_hopper=True),
    fused(
        "too-deep-bias",
        (2, 7, 10, 2, 136),
        3,
        border="shift",
        bias=True,
        paths=STREAMED,
        large=True,
        on_hopper=True,
    ),
    fused("long-window", (2, 270, 2, 72), 33, border="causal", large=True, on_hopper=True),
    fused("deeper-than-a-warp", (1, 4, 5, 1, 264), 3, value_depth=300, border="shift", bias=True, paths={}),
    fused("shift", (1, 23, 26, 2, 32), (7, 9), border="shift"),
    fused("shift-bias", (1, 21, 19, 3, 16), (5, 4), dilation=(2, 1), border="shift", bias=True),
    fused("shift-coarse", (1, 18, 20, 1, 16), 5, key=(1, 6, 10, 1, 16), border="shift"),
    fused("dilated", (1, 21, 35, 2, 32), 5, dilation=(2, 3), border="zero"),
    fused("small-map-large-dilation", (2, 3, 7, 2, 16), 3, dilation=5, bias=True),
    fused("causal", (2, 17, 20, 1, 64), (9, 5), causal=True),
    fused("causal-uneven-pieces", (1, 12, 35, 1, 16), (17, 15), causal=True, bias=True),
    fused("causal-bias", (1, 12, 13, 2, 16), (5, 7), causal=True, bias=True, border="zero"),
    fused("coarse-grouped", (4, 18, 20, 4, 16), 5, key=(2, 6, 10, 2, 16), causal=True),
    fused("grouped-bias", (2, 9, 10, 6, 16), 3, key=(1, 9, 10, 2, 16), bias=True),
    fused(
        "coarse-dilated-bias",
        (1, 12, 15, 2, 8),
        3,
        key=(1, 6, 5, 2, 8),
        dilation=2,
        bias=True,
        paths=TILED,
    ),
    fused("larger-than-image", (1, 3, 4, 2, 8), (9, 11), scale=0.7),
    fused("negative-scale", (1, 6, 7, 1, 8), 3, scale=-0.4, paths=TILED),
    fused(
        "tiny-line",
        (2, 7, 2, 3),
        3,
        border="causal",
        stride=2,
        bias=True,
        masked=True,
        extra=2,
        thorough=True,
    ),
    fused(
        "tiny-volume",
        (2, 2, 3, 4, 2, 2),
        2,
        key=(1, 2, 3, 2, 1, 2),
        border=("wrap", "zero", "shift"),
        thorough=True,
    ),
    fused("line", (2, 150, 2, 32), 19, border="causal", large=True),
    fused("line-wrapped", (1, 75, 2, 12), 6, stride=4, dilation=2, border="wrap", bias=True, masked=True),
    fused("line-coarse", (2, 42, 2, 72), 5, key=(1, 14, 1, 72), border="zero", bias=True),
    fused("blocks", (1, 14, 21, 2, 64), 7, stride=7, border="shift", bias=True),
    fused("mixed-borders", (2, 11, 19, 2, 20), (3, 4), stride=(2, 3), border=("zero", "wrap"), value_depth=8),
    fused(
        "padded-registers", (2, 13, 22, 4, 32), 5, key=(2, 13, 22, 2, 32), masked=True, extra=4, large=True
    ),
    fused("halved-many-tokens", (1, 6, 9, 1, 16), 3, causal=True, bias=True, masked=True, extra=83),
    fused("coarse-bias", (1, 16, 18, 2, 32), 3, key=(1, 4, 6, 2, 32), bias=True),
    fused(
        "volume", (2, 4, 6, 9, 1, 32), (3, 2, 3), border=("causal", "shift", "wrap"), bias=True, large=True
    ),
    fused("volume-deep", (1, 5, 3, 5, 1, 130), 2, dilation=(2, 1, 1), extra=3, masked=True, paths=TILED),
    *two_steps(
        "tiny",
        (2, 4, 3, 2, 3),
        (3, 2),
        key=(1, 4, 3, 1, 3),
        border=("causal", "zero"),
        bias=True,
        thorough=True,
    ),
    *two_steps("shifted", (2, 13, 18, 2, 32), (3, 5), dilation=(2, 1), border="shift", bias=True, large=True),
    *two_steps("line", (2, 70, 3, 12), 5, stride=2, dilation=3, border="wrap", bias=True),
    *two_steps(
        "volume",
        (2, 4, 6, 5, 1, 72),
        2,
        key=(2, 2, 3, 5, 1, 72),
        stride=(1, 1, 2),
        border=("mask", "wrap", "shift"),
    ),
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
    Bad("fused-tiny", {"border": "reflect"}, ValueError, "border must be one of"),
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
    Bad("fused-tiny", {"query": torch.ones(2, 2, 3)}, ValueError, "query must have.*one to three axes"),
    Bad("fused-tiny", {"key": torch.ones(2, 4, 2, 3)}, ValueError, "key must have.*the 2 axes of query"),
    Bad("fused-tiny", {"border": ("mask",)}, ValueError, "border must be one name.*2 axes"),
    Bad("fused-tiny", {"stride": 3}, ValueError, "stride must be at most kernel_size, 2, got 3 on axis 1"),
    Bad("fused-tiny", {"border": "wrap", "dilation": 2}, ValueError, r"4x5, got \(3 - 1\) . 2 on axis 0"),
    Bad("fused-tiny", {"causal": [True, False]}, TypeError, "use border='causal'"),
    Bad("fused-tiny", {"extra_key": torch.ones(2, 1, 2, 3)}, ValueError, "got only extra_key"),
    Bad("fused-tiny-shared", {"stride": 2}, ValueError, "cannot have a stride.*border='causal'"),
    Bad("fused-tiny-shared", {"border": "wrap"}, ValueError, "'wrap' cannot be causal.*border='causal'"),
    Bad("fused-tiny-line", {"causal": True}, ValueError, "needs two axes, got 1.*border='causal'"),
    Bad("fused-tiny-line", {"key_mask": torch.ones(2, 7)}, TypeError, "key_mask must be bool"),
    Bad("fused-tiny-line", {"key_mask": torch.ones(7) > 0}, ValueError, r"key_mask must have shape \(2, 7\)"),
    Bad(
        "fused-tiny-line", {"extra_value": torch.ones(2, 3, 2, 3)}, ValueError, "extra_value must have shape"
    ),
    Bad("fused-tiny-volume", {"stride": 2}, ValueError, "stride 2 with 4 queries and 2 keys on axis 2"),
    Bad("sum-tiny", {"kernel_size": 3}, ValueError, "weights must have the window's 9 taps, got 6"),
    Bad("scores-tiny", {"border": "shift"}, ValueError, r"bias must have shape \(2, 5, 3\)"),
    Bad("merge-tiny", {"lses1": torch.ones(2, 3)}, ValueError, r"lses\[1\] must have shape"),
]
