import functools
import math

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nearops.local_attention as ours
from nearops.local_attention import reference
from tests.benchmarks.row import Row, Workload, compiled, randn
from tests.contract.layouts import channels_first

from .blocks import by_blocks
from .cases import bias_sizes, per_axis
from .peers import dense_attention, flash_attention, flex, natten


def windows(x, size):
    """(B, C, H, W) to a view (B, C, H, W, size, size)."""
    return F.pad(x, [size // 2] * 4).unfold(2, size, 1).unfold(3, size, 1)


def unfold_similar(query, key, size):
    scores = (query[..., None, None] * windows(key, size)).sum(1)
    return scores.masked_fill(windows(torch.ones_like(key[:1, :1]), size)[0] == 0, -10000).flatten(3)


def unfold_weighting(value, weights, size):
    return (windows(value, size) * weights.unflatten(3, (size, size))[:, None]).sum((4, 5))


def unfold_attention(query, key, value, size, scale):
    q, k, v = (x.permute(0, 3, 4, 1, 2).flatten(0, 1) for x in (query, key, value))
    out = unfold_weighting(v, (unfold_similar(q * scale, k, size)).softmax(-1), size)
    return out.unflatten(0, (len(query), -1)).permute(0, 3, 4, 1, 2)


def with_unfold(function, **options):
    function = functools.partial(function, **options)
    return {"unfold": lambda: function, "compiled": compiled(function)}


def bilinear(name, size, image=(8, 64, 128, 128)):
    def make(device):
        similar = name == "f_similar"
        inputs = randn(
            device, torch.float32, image, image if similar else (image[0], *image[2:], size * size)
        )
        functions = (
            functools.partial(getattr(module, name), kH=size, kW=size) for module in (ours, reference)
        )
        peers = with_unfold(unfold_similar if similar else unfold_weighting, size=size)
        return Workload(inputs, *functions, peers, batched=(0, 1))

    return make


def cogview_unfused(module, q, k, v, coarse_k, coarse_v):
    scores = [module.f_similar(q, k, 9, 5), module.f_similar(q, coarse_k, 5, 5)]
    near, far = torch.cat(scores, -1).softmax(-1).split([45, 25], -1)
    return module.f_weighting(v, near, 9, 5) + module.f_weighting(coarse_v, far, 5, 5)


def cogview_fused(module, q, k, v, coarse_k, coarse_v):
    near = module.local_attention(q, k, v, (9, 5), scale=1.0, return_lse=True)
    far = module.local_attention(q, coarse_k, coarse_v, 5, scale=1.0, return_lse=True)
    return module.merge_attention([near[0], far[0]], [near[1], far[1]])


def cogview(block, shape):
    def make(device):
        inputs = randn(device, torch.float16, *[shape(60)] * 3, *[shape(20)] * 2, cpu_batch=2)
        inputs[0] /= 8
        fast, plain = (functools.partial(block, module) for module in (ours, reference))
        return Workload(inputs, fast, plain, {"compiled": compiled(plain)}, batched=range(5))

    return make


def fused(shape, size, block=None, bias=False, **options):
    def make(device):
        inputs = randn(device, torch.bfloat16, *[shape] * 3)
        if device == "cpu" and shape[3] > 4:  # or else the plain forms take minutes, and most of the memory
            inputs = [x[:, :, :, :2].contiguous() for x in inputs]
        inputs += [torch.randn(shape[3], size, size, device=device)] * bias

        def of(module):
            return lambda q, k, v, bias=None: module.local_attention(q, k, v, size, bias=bias, **options)

        if block is None:
            return Workload(inputs, of(ours), of(reference), batched=(0, 1, 2), time_plain=False)
        # Beyond this, the windows fill the card, and their compiled form can fault.
        fits = inputs[0].numel() * size**2 < 2**32
        peers = with_unfold(unfold_attention, size=size, scale=shape[4] ** -0.5) if fits else {}
        if device == "cuda":
            peers |= {"FlexAttention": lambda: flex(inputs, size, block), "NATTEN": lambda: natten(size)}
        return Workload(inputs, of(ours), of(reference), peers, batched=(0, 1, 2))

    return make


def any_window(
    shape, size, dtype=torch.bfloat16, keys=None, bias=False, padded=False, on_cpu=None, border="shift"
):
    def make(device):
        own = on_cpu if on_cpu and device == "cpu" else shape
        inputs = randn(device, dtype, own, *[keys or own] * 2)
        names = ["query", "key", "value"]
        if padded:  # each image lacks up to seven columns, and has four registers
            batch, height, width = inputs[0].shape[:3]
            widths = width - torch.arange(batch, device=device)[:, None, None] % 8
            inputs += randn(device, dtype, *[(batch, 4, *own[-2:])] * 2)
            inputs.append((torch.arange(width, device=device) < widths).repeat(1, height, 1))
            names += ["extra_key", "extra_value", "key_mask"]
        batched = range(len(inputs))
        if bias:
            inputs.append(torch.randn(own[-2], *bias_sizes(len(own) - 3, size, border=border), device=device))
            names.append("bias")

        def of(module):
            return lambda *x: module.local_attention(
                **dict(zip(names, x, strict=True)), kernel_size=size, border=border
            )

        def head_by_head(*maps):
            """For a volume, whose plain form would otherwise fill the card."""
            heads = zip(*(x.split(1, -2) for x in maps), strict=True)
            return torch.cat([checkpoint(of(reference), *head, use_reentrant=False) for head in heads], -2)

        if device == "cpu" or len(own) == 5:
            return Workload(inputs, of(ours), of(reference), batched=batched)
        peers = {"FlexAttention": lambda: flex(inputs, size, 128, border)}
        if len(own) == 4:
            return Workload(
                inputs,
                of(ours),
                of(reference),
                peers | {"FlashAttention-2": lambda: flash_attention(size)},
                batched,
            )
        return Workload(inputs, of(ours), head_by_head, peers, batched, time_plain=False)

    return make


def large_window(shape, size, stride=1, border="shift"):
    def make(device):
        inputs = randn(device, torch.bfloat16, *[shape] * 3)
        window = {"kernel_size": size, "stride": stride, "border": border}
        taps = math.prod(per_axis(size, len(shape) - 3))
        peers = {
            "FlexAttention": lambda: flex(inputs, size, 128, border, stride),
            "cuDNN dense": lambda: dense_attention(inputs, taps),
        }
        if len(shape) == 4:
            peers["FlashAttention-2"] = lambda: flash_attention(size)
        elif len(shape) == 5 and stride == 1:
            peers["NATTEN"] = lambda: natten(size)
        fast, plain = (functools.partial(f, **window) for f in (ours.local_attention, by_blocks))
        return Workload(inputs, fast, plain, peers, time_plain=False)

    return make


def two_steps(device):
    from natten.functional import na2d_av, na2d_qk

    inputs = [
        *randn(device, torch.bfloat16, *[(64, 4, 56, 56, 32)] * 3),
        torch.randn(4, 13, 13, device=device),
    ]
    inputs[0] /= 32**0.5

    def plain(*maps):
        q, k, v = (x.movedim(1, 3) for x in maps[:3])
        weights = reference.window_scores(q, k, 7, border="shift", bias=maps[3]).softmax(-1)
        return reference.window_sum(weights, v, 7, border="shift").movedim(3, 1)

    return Workload(
        inputs,
        lambda q, k, v, rpb: na2d_av(na2d_qk(q, k, 7, rpb=rpb).softmax(-1), v, 7),
        plain,
        batched=(0, 1, 2),
    )


def layer(device):
    inputs = [
        x.permute(0, 2, 3, 1).unsqueeze(3) for x in randn(device, torch.float32, *[(8, 64, 128, 128)] * 3)
    ]
    inputs[0] /= 8
    functions = (
        functools.partial(module.local_attention, kernel_size=11, scale=1.0) for module in (ours, reference)
    )
    return Workload(inputs, *functions, with_unfold(unfold_attention, size=11, scale=1.0), batched=(0, 1, 2))


def with_options(row, shape, size):
    """The row, then the row with each option, which may cost 30% more."""
    yield row
    target = tuple(round(1.3 * time, 3) for time in row.target)
    for name, option in [("bias", True), ("border", "shift"), ("causal", True), ("dilation", 2)]:
        make = fused(shape, size, **{name: option})
        yield Row(f"{row.name}-{name}", f"{row.name} with {name}={option!r}", make, target, on_cpu=False)


def original(*times):
    return {"original": times}


A3, A4, A5 = (64, 56, 56, 4, 32), (4, 128, 128, 16, 64), (1, 256, 256, 24, 64)
A7 = (1, 256, 256, 24, 128)
IMAGE = "float32 (8, 64, 128, 128)"

ROWS = [
    Row(
        "A1a", f"f_similar, {IMAGE}, 5x5", bilinear("f_similar", 5), (0.06, 0.2), 0.027, original(0.357, 1.53)
    ),
    Row("A1b", "the same, 11x11", bilinear("f_similar", 11), (0.12, 0.4), 0.043, original(0.881, 6.61)),
    Row("A1c", "the same, 21x21", bilinear("f_similar", 21), (0.35, 1.1), 0.11, original(2.47, 23.0)),
    Row(
        "A1d",
        f"f_weighting, {IMAGE}, 5x5",
        bilinear("f_weighting", 5),
        (0.06, 0.2),
        0.027,
        original(0.422, 1.53),
    ),
    Row(
        "A1e",
        "f_weighting, the same, 11x11",
        bilinear("f_weighting", 11),
        (0.12, 0.4),
        0.043,
        original(2.32, 6.6),
    ),
    Row("A1f", "the same, 21x21", bilinear("f_weighting", 21), (0.35, 1.1), 0.11, original(8.32, 23.0)),
    Row(
        "A2a",
        "CogView2's block, float16 (192, 64, 60, 60), by f_similar and f_weighting",
        cogview(cogview_unfused, lambda side: (192, 64, side, side)),
        (1.5, 4.5),
        0.12,
        original(22.1, 84.7),
    ),
    Row(
        "A2b",
        "the same by local_attention and merge_attention",
        cogview(cogview_fused, lambda side: (192, side, side, 1, 64)),
        (0.7, 2.6),
        0.12,
        original(22.1, 84.7),
    ),
    *with_options(
        Row(
            "A3",
            f"local_attention, bfloat16 {A3}, 7x7",
            fused(A3, 7, 64),
            (0.13, 0.6),
            0.069,
            {**original(6.25, 28.5), "NATTEN": (0.672, 4.31), "FlexAttention": (1.26, 3.62)},
        ),
        A3,
        7,
    ),
    *with_options(
        Row(
            "A4",
            f"local_attention, bfloat16 {A4}, 13x13",
            fused(A4, 13, 128),
            (0.4, 1.7),
            0.18,
            {**original(27.8, 138), "NATTEN": (1.22, 4.86), "FlexAttention": (2.45, 7.8)},
        ),
        A4,
        13,
    ),
    Row(
        "A5",
        f"local_attention, bfloat16 {A5}, 33x33",
        large_window(A5, 33, border="mask"),
        (1.8, 6.5),
        0.55,
        {"NATTEN": (3.73, 14.7), "FlexAttention": (5.18, 16.4)},
        on_cpu=False,
    ),
    Row("A6", f"local_attention, NCHW {IMAGE}, 11x11", layer, (0.24, 0.9), 0.06, original(3.24, 13.4)),
    Row(
        "A7",
        f"local_attention, bfloat16 {A7}, 33x33, shift",
        large_window(A7, 33),
        (2.8, 11),
        1.46,
        {"FlexAttention": (6.47, 21.8)},
        on_cpu=False,
    ),
    Row(
        "A8",
        "the same, 80x80, stride 16",
        large_window(A7, 80, 16),
        (9.3, 38),
        8.6,
        {"FlexAttention": (11.8, 44.5)},
        on_cpu=False,
    ),
    Row(
        "A9",
        f"local_attention, float32 {A3}, 7x7, shift, bias",
        any_window(A3, 7, torch.float32, bias=True),
        (0.55, 2.6),
        0.14,
    ),
    Row(
        "A10",
        "natten's na2d_qk with rpb, softmax and na2d_av, bfloat16 (64, 4, 56, 56, 32), 7x7",
        two_steps,
        (0.4, 1.3),
        0.17,
    ),
    Row(
        "A11",
        "local_attention, bfloat16 (8, 64, 64, 4, 256), 7x7, shift",
        large_window((8, 64, 64, 4, 256), 7),
        (0.22, 0.85),
        0.089,
        {"FlexAttention": (0.541, 3.34)},
        on_cpu=False,
    ),
    Row(
        "A12",
        "local_attention, bfloat16 (8, 128, 128, 4, 32) on 32x32 keys, 7x7, bias",
        any_window((8, 128, 128, 4, 32), 7, keys=(8, 32, 32, 4, 32), bias=True, border="mask"),
        (0.08, 0.33),
        0.024,
    ),
    Row(
        "A13",
        "A3 with a key mask and 4 extra tokens",
        any_window(A3, 7, padded=True, border="mask"),
        (0.18, 0.72),
        0.069,
    ),
    Row(
        "L1",
        "local_attention, bfloat16 (4, 16384, 16, 64), 64, causal",
        any_window((4, 16384, 16, 64), 64, on_cpu=(1, 16384, 2, 64), border="causal"),
        (0.25, 0.95),
        0.18,
        {"FlexAttention": (0.384, 1.64)},
    ),
    Row(
        "L2",
        "local_attention, bfloat16 (2, 16384, 16, 128), 1,024, causal",
        large_window((2, 16384, 16, 128), 1024, border="causal"),
        (0.62, 2.4),
        0.46,
        on_cpu=False,
    ),
    Row(
        "V1",
        "local_attention, bfloat16 (1, 16, 64, 64, 8, 64), 7x7x7, shift",
        any_window((1, 16, 64, 64, 8, 64), 7, on_cpu=(1, 8, 32, 32, 2, 64)),
        (0.7, 2.8),
        0.089,
        {"FlexAttention": (8.1, 21.7)},
    ),
    Row(
        "V2",
        "local_attention, bfloat16 (1, 8, 96, 192, 32, 32), 5x7x7, shift, and wrap on the last axis",
        any_window(
            (1, 8, 96, 192, 32, 32),
            (5, 7, 7),
            on_cpu=(1, 8, 24, 48, 2, 32),
            border=("shift", "shift", "wrap"),
        ),
        (2.3, 9.5),
        0.4,
        {"FlexAttention": (49.8, 140)},
    ),
    Row(
        "V3",
        "local_attention, bfloat16 (1, 16, 44, 80, 32, 128), 16x24x16, stride (1, 8, 16), shift",
        large_window((1, 16, 44, 80, 32, 128), (16, 24, 16), (1, 8, 16)),
        (11, 45),
        9.4,
        on_cpu=False,
    ),
]


def swept(shape=(8, 57, 61, 4, 32), size=7, dtype=torch.bfloat16, planar=False, **options):
    def make(device):
        inputs = randn(device, dtype, *[shape] * 3)
        if planar:
            inputs = [channels_first(x) for x in inputs]
        fast, plain = (
            functools.partial(module.local_attention, kernel_size=size, **options)
            for module in (ours, reference)
        )
        peers = (
            {"compiled": compiled(plain)}
            if options
            else with_unfold(unfold_attention, size=size, scale=shape[4] ** -0.5)
        )
        if inputs[0].numel() * size**2 >= 2**31:
            del peers["compiled"]  # which faults
        return Workload(inputs, fast, plain, peers, batched=(0, 1, 2), time_plain=size < 20)

    return Row(
        "A", f"local_attention, {dtype} {shape}{' NCHW' * planar}, {size}x{size} {options or ''}", make
    )


SWEEP = [
    *(swept((8, 57, 61, 2, depth)) for depth in (8, 16, 48, 128, 256)),
    *(swept(size=size) for size in (3, 7, 17, 33)),
    swept((1, 14, 14, 8, 32)),
    swept((80, 57, 61, 4, 32)),
    swept(dtype=torch.float16, planar=True),
    *(swept(size=size, dtype=torch.float32) for size in (3, 7, 13)),
    swept(dtype=torch.float32, border="shift"),
    *(
        Row("A", f"{name}, float32 {image}, {size}x{size}", bilinear(name, size, image))
        for name in ("f_similar", "f_weighting")
        for image, size in [((1, 256, 29, 31), 3), ((8, 8, 127, 129), 7)]
    ),
]
