"""The stand-in against NATTEN's recorded results, and where its generations differ."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

import natten
from natten import NeighborhoodAttention1D, NeighborhoodAttention2D, NeighborhoodAttention3D, functional
from tests.contract.compare import assert_all_close, assert_close
from tests.contract.vectors import Vectors

from . import dense

VECTORS = Vectors("natten", home="natten.functional")


@pytest.mark.kernels
@pytest.mark.parametrize("name", VECTORS.records)
def test_recorded_vectors(name, device):
    VECTORS.replay(name, device)


def test_fused_with_a_bias_and_other_values(device):
    inputs = [
        torch.randn(shape, device=device) for shape in [*[(2, 7, 9, 2, 8)] * 2, (2, 7, 9, 2, 5), (2, 5, 7)]
    ]
    dense.assert_same(
        lambda q, k, v, rpb: natten.na2d(
            q, k, v, (3, 4), 1, dilation=2, rpb=rpb, scale=0, xformers_kwargs={}
        ),
        lambda q, k, v, rpb: dense.attention(q, k, v, (3, 4), rpb=rpb, dilation=2),
        *inputs,
    )


def full_attention(q, k, v, causal):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5
    if causal:
        logits = logits.masked_fill(torch.ones_like(logits).triu(1) > 0, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3), v), logits.logsumexp(3).mT


def side_by_side(out, lse):
    return torch.cat([out, lse[..., None]], -1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (9, 14), (14, 9)])
def test_dense_attention(device, causal, queries, keys):
    maps = [
        torch.randn(shape, device=device) for shape in [(2, queries, 4, 8), (2, keys, 2, 8), (2, keys, 2, 12)]
    ]
    dense.assert_same(
        lambda *x: natten.attention(*x, causal), lambda *x: full_attention(*x, causal)[0], *maps
    )
    dense.assert_same(
        lambda *x: side_by_side(*natten.attention(*x, is_causal=causal, return_lse=True)),
        lambda *x: side_by_side(*full_attention(*x, causal)),
        *maps,
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("cumulative", [False, True])
def test_packed_sequences(device, causal, cumulative):
    q, k, v = torch.randn(1, 9, 2, 8, device=device), *torch.randn(2, 1, 12, 2, 8, device=device)
    lengths = {"seqlens_Q": [4, 0, 5], "seqlens_KV": [4, 1, 7]}
    if cumulative:
        lengths = {"cumulative_seqlen_Q": [0, 4, 4, 9], "cumulative_seqlen_KV": [0, 4, 5, 12]}
    options = {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in lengths.items()}
    parts = [
        full_attention(q[:, :4], k[:, :4], v[:, :4], causal),
        full_attention(q[:, 4:], k[:, 5:], v[:, 5:], causal),
    ]
    expected = [torch.cat(same, 1) for same in zip(*parts, strict=True)]
    assert_all_close(natten.attention(q, k, v, causal, **options, return_lse=True), expected)
    assert_close(natten.attention(q, k, v, causal, **options, max_seqlen_Q=5, max_seqlen_KV=7), expected[0])


@pytest.mark.parametrize(
    ("options", "has_rpb"),
    [
        ({}, False),
        ({"attn_drop": 0.0}, True),
        ({"attn_drop": 0.0, "is_causal": False}, False),
        ({"attn_drop": 0.0, "bias": False}, False),
        ({"bias": True}, True),
        ({"rel_pos_bias": True, "is_causal": False}, True),
    ],
)
def test_whether_a_module_has_a_bias(options, has_rpb):
    module = NeighborhoodAttention1D(8, 2, 3, **options)
    assert set(module.state_dict()) == {
        "qkv.weight",
        "qkv.bias",
        "proj.weight",
        "proj.bias",
        *["rpb"] * has_rpb,
    }
    assert (module.rpb is not None) == has_rpb


@pytest.mark.parametrize("saved_rpb", [False, True])
@pytest.mark.parametrize("options", [{}, {"attn_drop": 0.0}])
def test_checkpoints_of_each_generation_load(options, saved_rpb):
    saved = torch.nn.Sequential(NeighborhoodAttention2D(8, 2, 3, bias=saved_rpb))
    model = torch.nn.Sequential(NeighborhoodAttention2D(embed_dim=8, num_heads=2, kernel_size=3, **options))
    model.load_state_dict(saved.state_dict())
    model.load_state_dict({}, strict=False)  # which says nothing of this layer
    x = torch.randn(1, 4, 5, 8)
    assert torch.equal(model(x), saved(x)) and model.state_dict().keys() == saved.state_dict().keys()
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), saved(x))


def test_a_bias_that_was_asked_for_stays():
    module, state = NeighborhoodAttention2D(8, 2, 3, bias=True), NeighborhoodAttention2D(8, 2, 3).state_dict()
    assert module.load_state_dict(state, strict=False).missing_keys == ["rpb"] and module.rpb is not None


def test_modules_with_stride_and_causal_axes(device):
    window = {"stride": (1, 2, 3), "dilation": (2, 1, 1), "is_causal": (True, False, False)}
    module = NeighborhoodAttention3D(12, 3, (2, 4, 3), qk_scale=0.3, qkv_bias=False, **window).to(device)
    dense.assert_same_layer(module, torch.randn(2, 5, 6, 7, 12, device=device), 3, (2, 4, 3), 0.3, **window)
    old = NeighborhoodAttention3D(12, 3, kernel_size=3, kernel_size_d=5, dilation=2, dilation_d=1)
    assert (old.kernel_size, old.dilation) == ((5, 3, 3), (1, 2, 2))


def test_a_short_input_is_padded(device):
    module, x = (
        NeighborhoodAttention2D(8, 2, 3, dilation=2, bias=True).to(device),
        torch.randn(2, 4, 7, 8, device=device),
    )
    padded = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 2))
    assert_close(module(x), dense.layer(padded, module.state_dict(), 2, 3, dilation=2)[:, :4])


def test_dropout_acts_on_the_weights(device):
    module, x = (
        NeighborhoodAttention1D(4, 1, 3, attn_drop=0.5).to(device),
        torch.randn(1, 6, 4, device=device),
    )
    exact = copy.deepcopy(module).eval()(x)
    samples = module(x.expand(4000, -1, -1))
    assert samples.std(0).min() > 0.01
    torch.testing.assert_close(samples.mean(0), exact[0], rtol=0, atol=0.03)


def test_a_module_compiles(device):
    module, x = (
        NeighborhoodAttention2D(8, 2, 3, dilation=2, bias=True).to(device),
        torch.randn(2, 4, 7, 8, device=device),
    )
    assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))


X, HEADS_FIRST, LINE = torch.ones(1, 6, 8, 2, 4), torch.ones(1, 2, 6, 8, 4), torch.ones(1, 6, 2, 4)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: natten.na2d(X, X, X, 3, 2), TypeError, "dilation=... or stride=..."),
        (lambda: NeighborhoodAttention2D(8, 2, 3, 2), TypeError, "dilation=... or stride=..."),
        (lambda: NeighborhoodAttention2D(8, 2, 3, 1, True), TypeError, "by keyword"),
        (lambda: natten.attention(LINE, LINE, LINE, 0.5), TypeError, "pass scale="),
        (lambda: natten.na2d(X, X, X, 3, dilaton=2), TypeError, "unexpected keyword argument 'dilaton'"),
        (lambda: natten.na2d(X, X, X, (3, 1)), ValueError, "at least 2, got 1 on axis 1"),
        (
            lambda: natten.na2d(X, X, X, 3, stride=(1, 4)),
            ValueError,
            "at most kernel_size, 3, got 4 on axis 1",
        ),
        (lambda: natten.na2d(X, X, X, 4, dilation=2, is_causal=True), ValueError, r"6, got 4 \* 2 on axis 0"),
        (
            lambda: natten.na2d(X, X, X, 3, is_causal=(True, "no")),
            TypeError,
            "is_causal must be True or False",
        ),
        (lambda: natten.na2d(X, X[:, :3], X[:, :3], 3), ValueError, "key must have query's batch and axes"),
        (lambda: natten.na1d(X, X, X, 3), ValueError, "query must have shape.*1 axes"),
        (lambda: natten.na2d(X, X, X, 3, additional_keys=LINE), ValueError, "must come together"),
        (
            lambda: natten.na2d(X, X, X, 3, is_causal=True, rpb=torch.ones(2, 5, 5)),
            ValueError,
            "rpb is undefined",
        ),
        (lambda: functional.na2d_av(HEADS_FIRST, HEADS_FIRST, 3), ValueError, "attn must have 9 weights"),
        (
            lambda: functional.na2d_qk(HEADS_FIRST, HEADS_FIRST, 3, 1, LINE),
            ValueError,
            "additional_keys must have",
        ),
        (lambda: natten.attention(LINE, LINE, LINE, seqlens_Q=[7], seqlens_KV=[6]), ValueError, "at most 6"),
        (lambda: natten.attention(LINE, LINE, LINE, seqlens_Q=[6]), ValueError, "need seqlens_KV"),
        (lambda: NeighborhoodAttention2D(8, 3, 3), ValueError, "num_heads must divide"),
        (lambda: NeighborhoodAttention2D(8, 2, 3)(X), ValueError, "x must have shape"),
        (lambda: natten.set_memory_usage_preference("lavish"), ValueError, "pref must be one of"),
    ],
)
def test_bad_input(call, error, match):
    with pytest.raises(error, match=match):
        call()


@pytest.mark.parametrize(
    "name", ["fused_na", "fna", "gemm_na", "tiled_na", "tf32_in_gemm_na", "kv_parallelism_in_fused_na"]
)
def test_switches_keep_their_state(name):
    for mode in (True, False):
        getattr(natten, f"use_{name}")(mode)
        assert getattr(natten.context, f"is_{name}_enabled")() is mode


def test_the_other_switches():
    natten.use_autotuner(backward_pass=True, forward_pass=False, thorough_mode_forward=True)
    assert natten.is_autotuner_enabled() and not natten.is_autotuner_enabled_for_forward()
    assert natten.is_autotuner_thorough_for_forward()
    natten.disable_autotuner()
    natten.set_memory_usage_preference("strict")
    assert not natten.is_autotuner_enabled() and natten.is_memory_usage_strict()
    assert natten.has_half(0) == natten.has_cuda() and natten.get_bwd_configs_for_cutlass_fna(X, X, X) == []


def test_a_missing_family_says_what_to_install():
    code = "import sys; sys.modules['nearops.local_attention'] = None; import natten"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: This natten is nearops's stand-in, and needs nearops-local-attention" in done.stderr
