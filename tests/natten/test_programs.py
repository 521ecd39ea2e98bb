"""The imports and calls of published programs, at their kernel, dilation and head sizes, on small maps."""

import functools
import importlib.metadata

import pytest
import torch

from . import dense
from .dense import assert_same, assert_same_layer


def randn(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def trained(module, device):
    """The bias starts too small to show a mistake."""
    torch.nn.init.normal_(module.rpb)
    return module.to(device)


def assert_two_steps(
    qk, av, device, shape, size, dilation=1, bias=True, value_depth=None, dtype=torch.float32
):
    """The programs split one projection, so their maps are views with the heads last in memory."""
    rank, heads = len(shape) - 3, shape[1]
    maps = randn(
        device,
        *[
            (shape[0], *shape[2:-1], heads, depth)
            for depth in (shape[-1], shape[-1], value_depth or shape[-1])
        ],
        dtype=dtype,
    )
    inputs = [x.movedim(-2, 1) for x in maps] + randn(device, (heads, *[2 * size - 1] * rank)) * bias

    def ours(q, k, v, rpb=None):
        scores = qk(q * shape[-1] ** -0.5, k, rpb)
        out = av(scores.softmax(-1), v)
        assert scores.is_contiguous() and out.is_contiguous()
        return out

    def formula(q, k, v, rpb=None):
        return dense.av(
            dense.qk(q * shape[-1] ** -0.5, k, size, dilation, rpb).softmax(-1), v, size, dilation
        )

    assert_same(ours, formula, *inputs)


@pytest.mark.parametrize("dilation", [1, 3])
def test_transformers_dinat(device, dilation):
    """The model itself runs in `nox -s programs`."""
    from natten.functional import natten2dav, natten2dqkrpb

    assert importlib.metadata.version("natten") == "0.21.7+nearops"
    steps = (
        lambda q, k, rpb: natten2dqkrpb(q, k, rpb, 7, dilation),
        lambda a, v: natten2dav(a, v, 7, dilation),
    )
    assert_two_steps(*steps, device, (1, 2, 21, 23, 32), 7, dilation)


@pytest.mark.parametrize(("size", "dilation", "side"), [(7, None, 14), (7, 8, 56), (11, 2, 24)])
def test_nat_and_dinat(device, size, dilation, side):
    import natten
    from natten import NeighborhoodAttention2D
    from natten.flops import add_natten_handle  # noqa: F401

    options = {"rel_pos_bias": True} if hasattr(natten, "context") else {"bias": True}
    module = NeighborhoodAttention2D(
        32,
        kernel_size=size,
        dilation=dilation,
        num_heads=1,
        qkv_bias=True,
        qk_scale=None,
        attn_drop=0.0,
        proj_drop=0.0,
        **options,
    )
    assert_same_layer(
        trained(module, device), *randn(device, (1, side, side, 32)), 1, size, dilation=dilation or 1
    )


def test_oneformer(device):
    from natten import NeighborhoodAttention2D

    module = NeighborhoodAttention2D(
        64,
        kernel_size=11,
        dilation=2,
        num_heads=2,
        qkv_bias=True,
        qk_scale=None,
        attn_drop=0.0,
        proj_drop=0.0,
    )
    assert module.state_dict()["rpb"].shape == (2, 21, 21)
    with torch.autocast(device, torch.float16):
        assert_same_layer(
            trained(module, device), *randn(device, (1, 22, 25, 64)), 2, 11, dilation=2, limit=5e-3
        )


def test_k_diffusion(device):
    import natten

    assert natten.has_fused_na()
    maps = randn(device, *[(2, 9, 12, 2, 64)] * 3, dtype=torch.bfloat16)
    maps[0] /= 8
    assert_same(
        lambda *x: natten.functional.na2d(*x, 7, scale=1.0), lambda *x: dense.attention(*x, 7, 1.0), *maps
    )
    steps = (
        lambda q, k, _: natten.functional.na2d_qk(q, k, 7),
        lambda a, v: natten.functional.na2d_av(a, v, 7),
    )
    assert_two_steps(*steps, device, (2, 2, 9, 12, 64), 7, bias=False, dtype=torch.bfloat16)


@pytest.mark.parametrize("dilation", [1, 64, 256])
def test_allin1(device, dilation):
    from natten.functional import natten1dav, natten1dqkrpb, natten2dav, natten2dqkrpb

    steps = (
        lambda q, k, rpb: natten1dqkrpb(q, k, rpb, 5, dilation),
        lambda a, v: natten1dav(a, v, 5, dilation),
    )
    assert_two_steps(*steps, device, (2, 2, 5 * dilation + 31, 12), 5, dilation)
    steps = lambda q, k, rpb: natten2dqkrpb(q, k, rpb, 5, 1), lambda a, v: natten2dav(a, v, 5, 1)
    assert_two_steps(*steps, device, (1, 2, 5, 60, 12), 5)


@pytest.mark.parametrize(
    ("sides", "size", "dilation"), [((10240 + 7,), 5, 2048), ((900, 897), 7, 128), ((310, 308), 11, 28)]
)
def test_the_largest_dilations(device, sides, size, dilation):
    """Those of allin1, StyleNAT and OneFormer. Each lattice is a problem of its own, and a small one."""
    from natten import functional

    qk, av = (getattr(functional, f"na{len(sides)}d_{step}") for step in ("qk", "av"))
    q, k, v, rpb = randn(device, *[(1, 1, *sides, 4)] * 3, (1, *[2 * size - 1] * len(sides)))
    out = av(qk(q, k, size, dilation, rpb=rpb).softmax(-1), v, size, dilation)
    for residue in (0, dilation - 1):
        lattice = (..., *[slice(residue, None, dilation)] * len(sides), slice(None))
        expected = dense.av(dense.qk(q[lattice], k[lattice], size, rpb=rpb).softmax(-1), v[lattice], size)
        torch.testing.assert_close(out[lattice], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("size", "dilation", "depth"), [(3, 1, 32), (7, 4, 4)])
def test_stylenat(device, size, dilation, depth):
    from natten import use_autotuner, use_fused_na
    from natten.functional import na2d_av, na2d_qk

    use_fused_na(True)
    use_autotuner(forward_pass=True, backward_pass=True)
    window = {"kernel_size": size, "dilation": dilation}
    steps = lambda q, k, rpb: na2d_qk(q, k, rpb=rpb, **window), functools.partial(na2d_av, **window)
    assert_two_steps(*steps, device, (1, 2, 32, 32, depth), size, dilation)


def test_naf(device):
    from natten import na2d
    from natten.functional import na2d_av, na2d_qk

    window = {"kernel_size": (9, 9), "dilation": (2, 3)}
    steps = lambda q, k, _: na2d_qk(q, k, **window), functools.partial(na2d_av, **window)
    assert_two_steps(*steps, device, (1, 4, 18, 27, 64), 9, (2, 3), bias=False, value_depth=96)
    maps = randn(device, *[(1, 18, 27, 4, depth) for depth in (64, 64, 96)])
    ours = functools.partial(na2d, stride=1, backend="cutlass-fna", **window)
    assert_same(ours, functools.partial(dense.attention, **window), *maps)


@pytest.mark.parametrize(("size", "depth"), [(5, 8), (7, 12), (13, 16)])
def test_overlock(device, size, depth):
    from natten.functional import na2d_av

    def mix(av, weights, x):
        return av(weights.permute(0, 1, 3, 4, 2).softmax(-1), x.permute(0, 1, 3, 4, 2), kernel_size=size)

    inputs = randn(device, (2, 2, size * size, 14, 15), (2, 2, depth, 14, 15))  # both come from convolutions
    assert_same(functools.partial(mix, na2d_av), functools.partial(mix, dense.av), *inputs)


@pytest.mark.parametrize(("size", "depth"), [(7, 36), (9, 20), (11, 32)])
def test_segman(device, size, depth):
    from natten import NeighborhoodAttention2D, use_fused_na, use_gemm_na  # noqa: F401
    from natten.flops import add_natten_handle, av_2d_flop, qk_2d_rpb_flop  # noqa: F401
    from natten.functional import na2d, na2d_av, na2d_qk, natten2dav, natten2dqkrpb  # noqa: F401

    window = {"kernel_size": size, "dilation": 1}
    steps = lambda q, k, rpb: na2d_qk(q, k, rpb=rpb, **window), functools.partial(na2d_av, **window)
    assert_two_steps(*steps, device, (1, 2, 12, 16, depth), size)


def test_agileformer(device):
    from natten.functional import na2d_av, na2d_qk_with_bias

    steps = lambda q, k, rpb: na2d_qk_with_bias(q, k, rpb, 7, 1), lambda a, v: na2d_av(a, v, 7, 1)
    assert_two_steps(*steps, device, (2, 2, 14, 14, 32), 7)


def test_weathermesh(device):
    import natten
    from natten.functional import FusedNeighborhoodAttention3D
    from natten.types import CausalArg3DTypeOrDed, Dimension3DTypeOrDed  # noqa: F401
    from natten.utils import check_all_args

    natten.use_fused_na(True)
    natten.use_kv_parallelism_in_fused_na(True)
    natten.set_memory_usage_preference("unrestricted")
    window = check_all_args(3, (5, 7, 7), 1, False)
    tiles = ((8, 2, 4), (8, 2, 4)), ((8, 4, 2), (8, 2, 4), (1, 45, 30), False)

    def ours(qkv):
        return FusedNeighborhoodAttention3D.apply(*qkv.unbind(4), None, *window, 32**-0.5, *tiles)

    inputs = randn(device, (1, 6, 8, 9, 3, 32, 32), dtype=torch.float16)
    assert_same(ours, lambda qkv: dense.attention(*qkv.unbind(4), (5, 7, 7)), *inputs)


@pytest.mark.parametrize(
    ("sides", "size", "stride", "dilation"),
    [
        ((2, 16, 32), (2, 12, 24), (1, 4, 8), 1),
        ((2, 29, 57), (2, 28, 56), (1, 4, 8), 1),
        ((24, 9, 16), (24, 4, 16), 1, (1, 2, 1)),
        ((2, 16, 80), (2, 12, 16), (1, 4, 1), (1, 1, 5)),
    ],
)
def test_cosmos(device, sides, size, stride, dilation):
    """Each of its windows, with the axes that a dense formula could not hold cut down."""
    import natten
    from natten.functional import neighborhood_attention_generic

    natten.use_kv_parallelism_in_fused_na(True)
    natten.set_memory_usage_preference("unrestricted")
    assert tuple(map(int, natten.__version__.split("."))) >= (0, 21, 5)  # noqa: RUF048
    window = {"kernel_size": size, "stride": stride, "dilation": dilation, "is_causal": False}
    tiles = {"q_tile_shape": (4, 4, 8), "kv_tile_shape": (4, 4, 8), "backward_q_tile_shape": (4, 4, 4)}
    tiles |= {
        "backward_kv_tile_shape": (4, 4, 8),
        "backward_use_pt_reduction": False,
        "backend": "hopper-fna",
    }

    def ours(q, k, v):
        return neighborhood_attention_generic(query=q, key=k, value=v, **window, **tiles)

    maps = randn(device, *[(1, *sides, 1, 128)] * 3, dtype=torch.bfloat16)
    assert_same(ours, functools.partial(dense.attention, **window), *maps)


def test_cosmos_with_text(device):
    import natten

    def ours(q, k, v, text_k, text_v):
        near, near_lse = natten.na3d(q, k, v, kernel_size=(2, 3, 4), return_lse=True)
        far, far_lse = natten.attention(q.flatten(1, 3), text_k, text_v, return_lse=True)
        return natten.merge_attentions([near.flatten(1, 3), far], [near_lse.flatten(1, 3), far_lse])[0]

    def formula(q, k, v, text_k, text_v):
        q, k, v, text_k, text_v = (x.movedim(-2, 1) for x in (q / 128**0.5, k, v, text_k, text_v))
        weights = torch.cat([dense.logits(q, k, (2, 3, 4)), q.flatten(2, 4) @ text_k.mT], -1).softmax(-1)
        return (weights @ torch.cat([v.flatten(2, 4), text_v], 2)).movedim(1, 2)

    assert_same(
        ours,
        formula,
        *randn(device, *[(1, 3, 5, 6, 2, 128)] * 3, *[(1, 77, 2, 128)] * 2, dtype=torch.bfloat16),
    )
