import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

from nearops import rnn
from nearops.rnn import reference
from tests.contract.cards import paths_in
from tests.contract.case import output_grad
from tests.contract.compare import assert_all_close, assert_as_good, assert_close, assert_runs_correctly
from tests.contract.families import for_dtypes

from .cases import by_steps, sequences

every_kind = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


def twins(kind, *args, **kwargs):
    """Our module and torch's, from the same seed."""
    modules = []
    for library in (rnn, nn):
        torch.manual_seed(1)
        modules.append(getattr(library, kind)(*args, **kwargs))
    torch.testing.assert_close(*(module.state_dict() for module in modules), rtol=0, atol=0)
    return modules


def with_gradients(module, outputs):
    outputs = [x for x in tree_leaves(outputs) if x is not None and x.is_floating_point()]
    return [
        *outputs,
        *torch.autograd.grad(outputs, list(module.parameters()), [output_grad(x, 0) for x in outputs]),
    ]


@pytest.mark.parametrize("shape", [(4, 3, 5), (4, 5)], ids=["batched", "unbatched"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (kind, options)
        for kind in ("LSTM", "GRU")
        for options in ({}, {"num_layers": 3, "bidirectional": True, "batch_first": True}, {"bias": False})
    ]
    + [("LSTM", {"proj_size": 4, "num_layers": 2, "bidirectional": True})],
    ids=str,
)
def test_same_as_torch(device, kind, options, shape):
    ours, theirs = twins(kind, 5, 6, device=device, **options)
    x = torch.randn(shape, device=device)
    with torch.no_grad():
        hx = theirs(x)[1]
    for given in (None, hx):
        assert_all_close(*(with_gradients(module, module(x, given)) for module in (ours, theirs)))


@pytest.mark.parametrize("shape", [(3, 5), (5,)], ids=["batched", "unbatched"])
@every_kind
def test_cells_same_as_torch(device, kind, shape):
    modules, x = twins(f"{kind}Cell", 5, 6, device=device), torch.randn(shape, device=device)
    assert_all_close(*(with_gradients(module, module(x, module(x))) for module in modules))


@every_kind
def test_lengths_and_packing(device, kind):
    ours, theirs = twins(kind, 5, 6, 2, bidirectional=True, device=device)
    x, lengths = torch.randn(7, 4, 5, device=device), torch.tensor([2, 6, 1, 4])
    with torch.no_grad():
        hx = theirs(x)[1]
    x[6] = torch.nan  # padding is never read
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    assert_all_close(*(with_gradients(module, module(packed, hx)) for module in (ours, theirs)))
    out, last = theirs(packed, hx)
    expected = with_gradients(theirs, (pad_packed_sequence(out, total_length=7)[0], last))
    assert_all_close(with_gradients(ours, ours(x, hx, lengths=lengths)), expected)
    with pytest.raises(ValueError, match=r"lengths must be in \[0, 7\], got 3 to 8"):
        ours(x, lengths=lengths + 2)


def test_reset_with_batch_first(device):
    module, x = rnn.GRU(5, 6, 2, batch_first=True, device=device), torch.randn(3, 8, 5, device=device)
    reset = (torch.arange(8, device=device) == 5).expand(3, 8)
    assert_close(module(x, reset=reset)[0], torch.cat([module(x[:, :5])[0], module(x[:, 5:])[0]], 1))


@pytest.mark.parametrize("options", [{}, {"proj_size": 3}])
def test_a_first_reset_cuts_off_a_nan(device, options):
    module, x = rnn.LSTM(5, 6, device=device, **options), torch.randn(4, 2, 5, device=device)
    reset = (torch.arange(4, device=device) == 0)[:, None].expand(4, 2)
    state = [torch.full((1, 2, size), torch.nan, device=device) for size in (module.proj_size or 6, 6)]
    assert_all_close(with_gradients(module, module(x, state, reset=reset)), with_gradients(module, module(x)))


def test_dropout_is_between_layers_and_in_training_only(device):
    ours, theirs = twins("LSTM", 5, 6, 2, dropout=1.0, device=device)
    x = torch.randn(4, 3, 5, device=device)
    assert_close(ours(x)[0], ours(x * 2)[0])
    assert_close(ours.eval()(x)[0], theirs.eval()(x)[0])


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize(
    ("steps", "batch", "units"), [(7, 5, 32), (7, 5, 104), (7, 1100, 128), (7, 9, 264), (2, 400, 520)]
)
@every_kind
def test_an_absent_state_is_zeros(device, kind, steps, batch, units, keeps):
    """Some paths then read no state, and one leaves out its first product."""
    options = {"device": device, "dtype": torch.float16 if device == "cuda" else torch.float32}
    module, x = getattr(rnn, kind)(16, units, **options), torch.randn(steps, batch, 16, **options)
    zeros, lengths = torch.zeros(1, batch, units, **options), torch.arange(batch) % (steps + 1)
    with torch.set_grad_enabled(keeps):
        results = [module(x, hx, lengths=lengths) for hx in (None, zeros if kind == "GRU" else [zeros] * 2)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    if keeps:
        torch.testing.assert_close(*(with_gradients(module, result) for result in results), rtol=0, atol=1e-3)


@for_dtypes(torch.float32, torch.float64, torch.float16, torch.bfloat16)
def test_saturated_gates_and_unused_outputs(device, dtype):
    gates = (torch.randn(6, 32, device=device).sign() * 1e4).to(dtype).requires_grad_()
    state = torch.randn(6, 8, device=device).to(dtype).requires_grad_()

    def results(lstm, gru):
        outputs = [*lstm(gates, gates, state), gru(gates[:, :24], gates[:, :24] / 2, state)]
        return [
            *outputs,
            *(
                x
                for out in outputs
                for x in torch.autograd.grad(out.sum(), [gates, state], retain_graph=True)
            ),
        ]

    actual, expected = (
        results(rnn.LSTMFused(), rnn.GRUFused.apply),
        results(rnn.reference.lstm_cell, rnn.reference.gru_cell),
    )
    torch.testing.assert_close(
        actual, expected, rtol=4 * torch.finfo(dtype).eps, atol=4 * torch.finfo(dtype).eps
    )


def is_persistent(card, batch, units):
    """The rule of docs/limits.md."""
    return card.architecture >= 80 and batch <= 64 * (card.multiprocessors // -(-units // 16))


@pytest.mark.cuda
@pytest.mark.parametrize(("batch", "units"), [(16, 256), (64, 512), (5, 100)])
@every_kind
def test_tf32_follows_the_switch(monkeypatch, kind, batch, units, card):
    ours, theirs = twins(kind, units, units, device="cuda")
    x = torch.randn(40, batch, units, device="cuda")
    expected = with_gradients(theirs, theirs.double()(x.double()))
    with rnn.trace_kernels() as kernels:
        assert_all_close(with_gradients(ours, ours(x)), expected)
    assert paths_in(kernels) == {"general"}
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with rnn.trace_kernels() as kernels:
        actual = with_gradients(ours, ours(x))
    in_one_kernel = [name.endswith(("/persistent", "/resident", "/sliced", "/hopper")) for name in kernels]
    assert in_one_kernel.count(True) == 2 * is_persistent(card, batch, units)
    for results in zip(actual, expected, with_gradients(theirs, theirs.float()(x)), strict=True):
        assert_as_good(*results, eps=2**-10)


@pytest.mark.cuda
@every_kind
def test_per_step_path_uses_tf32_under_the_switch(monkeypatch, kind):
    """In two directions, which run on two streams."""
    ours, theirs = twins(kind, 70, 1030, bidirectional=True, device="cuda")
    x = torch.randn(6, 333, 70, device="cuda")
    expected, exact = with_gradients(theirs, theirs.double()(x.double())), ours(x)[0]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    actual = with_gradients(ours, ours(x))
    assert not torch.equal(actual[0], exact)
    for results in zip(actual, expected, with_gradients(theirs, theirs.float()(x)), strict=True):
        assert_as_good(*results, eps=2**-10)


@pytest.mark.parametrize(
    ("kind", "options"), [("LSTM", {}), ("LSTM", {"proj_size": 3}), ("GRU", {})], ids=str
)
def test_tf32_route_under_transforms(monkeypatch, kind, options):
    """On the CPU its products are exact, so it must agree with the other route."""
    module, x = getattr(rnn, kind)(5, 6, 2, **options), torch.randn(4, 3, 5)
    reset = torch.rand(4, 3) < 0.3

    def run(x):
        return module(x, reset=reset)[0]

    def results():
        torch.compiler.reset()
        slope = torch.func.grad(lambda x: run(x).square().sum())
        return [
            *with_gradients(module, torch.compile(run, fullgraph=True, backend="aot_eager")(x)),
            *with_gradients(module, slope(x)),
            *torch.func.jvp(run, (x,), (x,)),
            torch.vmap(slope)(torch.stack([x, -x])),
            module(x[:, :0])[0],
        ]

    expected = results()
    monkeypatch.setattr(rnn._direction, "uses_tf32", lambda x: True)
    assert_all_close(results(), expected)


ODD_LAYERS = [
    (1, 70, 3, 5, {"bidirectional": True}),
    (4, 3, 8, 37, {"bidirectional": True, "num_layers": 2, "batch_first": True}),
    (3, 13, 21, 16, {"bias": False}),
    (3, 4, 13, 139, {"num_layers": 2}),
]


def meets_no_cublas(pads, dtype, steps, batch, inputs, units, options):
    return pads and dtype == torch.float16 and steps > 1 and units < 100


@pytest.mark.parametrize(
    ("pads", "dtype", "steps", "batch", "inputs", "units", "options"),
    [
        pytest.param(pads, dtype, *layer, marks=[pytest.mark.kernels] * meets_no_cublas(pads, dtype, *layer))
        for pads in (False, True)
        for dtype in (torch.float64, torch.float32, torch.float16)
        for layer in ODD_LAYERS
    ],
    ids=str,
)
@every_kind
def test_padding_changes_no_result(
    monkeypatch, device, kind, pads, steps, batch, inputs, units, options, dtype
):
    monkeypatch.setattr(rnn._layer, "_pads", lambda *_: pads)
    module = getattr(rnn, kind)(inputs, units, **options).half()
    x = torch.randn(inputs, steps, batch).half().permute(1, 2, 0)
    hx = torch.randn(
        1 + (kind == "LSTM"), module.num_layers * (1 + module.bidirectional), batch, units
    ).half()
    reset = None if module.bidirectional else torch.rand(steps, batch) < 0.3
    lengths = torch.arange(batch) % steps + 1

    def time_first(x):
        return x if x is None or not module.batch_first else x.transpose(0, 1)

    def ours(x, hx, reset=None, lengths=None):
        hx = None if hx is None else tuple(hx) if kind == "LSTM" else hx[0]
        out, last = module(time_first(x), hx, reset=time_first(reset), lengths=lengths)
        return time_first(out), *tree_leaves(last)

    def plain(x, states, **marks):
        states = x.new_zeros(hx.shape) if states is None else states
        return by_steps(module, x, states, **marks, **dict(module.named_parameters()))

    def results(run, device, dtype, has_state, marks):
        module.to(device, dtype)
        leaves = [
            x.to(device, dtype).requires_grad_(),
            hx.to(device, dtype).requires_grad_() if has_state else None,
        ]
        marks = {name: mark.to(device) for name, mark in marks.items() if mark is not None}
        outputs = run(*leaves, **marks)
        wanted = [*leaves[: 1 + has_state], *module.parameters()]
        grads = torch.autograd.grad(
            outputs, wanted, [torch.ones_like(out).cumsum(-1) / units for out in outputs]
        )
        with torch.no_grad():
            return [result.cpu().double() for result in (*outputs, *grads, *run(*leaves, **marks))]

    for call in itertools.product([False, True], [{}, {"reset": reset, "lengths": lengths}]):
        pairs = zip(
            results(ours, device, dtype, *call), results(plain, "cpu", torch.float64, *call), strict=True
        )
        for actual, expected in pairs:
            assert (actual - expected).abs().max() <= 16 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize(("batch", "inputs", "units"), [(1, 1, 1), (3, 301, 7), (97, 9, 33)])
@every_kind
def test_small_products_share_a_launch(monkeypatch, kind, batch, inputs, units, card):
    torch.manual_seed(1)
    ours = getattr(rnn, kind)(inputs, units, bidirectional=True, device="cuda")
    theirs = getattr(nn, kind)(inputs, units, bidirectional=True).double()
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(3, batch, inputs, device="cuda")
    expected = with_gradients(theirs, theirs(x.cpu().double()))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with rnn.trace_kernels() as kernels:
        actual = with_gradients(ours, ours(x))
    assert kernels.count("small_products") == 2 * (card.architecture >= 80)
    for result, exact in zip(actual, expected, strict=True):
        assert (result.cpu() - exact).abs().max() <= 2**-8 * exact.abs().max()


@pytest.mark.parametrize(
    "sizes", [(24, 16, 40), (1, 7, 5), (5, 1, 3), (6, 9, 1), (4, 0, 3), (0, 2, 3)], ids=str
)
def test_tf32_product(device, sizes):
    """Small integers, which TF32 holds exactly."""
    product = torch.ops.nearops_rnn.tf32_product.default
    left, right = (torch.randint(-9, 9, shape, device=device).float() for shape in (sizes[:2], sizes[1:]))
    layouts = [lambda x: x, lambda x: x.T.contiguous().T, lambda x: torch.stack([x, x], 2)[..., 1]]
    for first, second in itertools.product(layouts, layouts):
        assert torch.equal(product(first(left), second(right)), left @ right)
    if sizes == (1, 7, 5):
        leaves = left.double().requires_grad_(), right.double().requires_grad_()
        assert torch.autograd.gradcheck(product, leaves, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(product, leaves)
        torch.library.opcheck(product, leaves)


@pytest.mark.cuda
@for_dtypes(torch.float16, torch.bfloat16)
@pytest.mark.parametrize(("rows", "columns"), [(408, 8), (64, 64), (1024, 256)])
@pytest.mark.parametrize("by_columns", list(itertools.product([False, True], repeat=2)), ids=str)
def test_a_long_product_counts_its_last_terms(by_columns, rows, columns, dtype):
    """Left alone, cuBLAS drops them at some lengths, such as 6,404 on an H100."""
    for inner in [*range(1028, 9000, 64), *range(8200, 40000, 640)]:
        factors = torch.zeros(rows, inner, device="cuda"), torch.ones(inner, columns, device="cuda")
        factors[0][:, [0, -1]] = torch.tensor([1.0, 2.0], device="cuda")
        factors[1][-1] = 3
        laid_out = [x.T.contiguous().T if turn else x for x, turn in zip(factors, by_columns, strict=True)]
        assert (torch.ops.nearops_rnn.tf32_product(*(x.to(dtype) for x in laid_out)) == 7).all(), inner


def is_taken(path, card, gates, units, dtype):
    """Whether a path can take a sequence, by the rules of docs/limits.md."""
    most_bytes = {"resident": 1024 if card.architecture >= 90 else 256, "sliced": card.shared_bytes // 72}
    most_bytes["hopper"] = math.inf if card.architecture == 90 else 0
    most_bytes["in_block"] = 512 if card.shared_bytes > 2**17 * gates / 3 else 384
    fits = units * dtype.itemsize <= most_bytes.get(path, math.inf) and units <= 16 * card.multiprocessors
    return card.architecture >= 80 and fits


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("path", "batch", "units"),
    [("in_warps", *sizes) for sizes in [(3, 13), (5, 32), (11, 40), (3, 64), (300, 40)]]
    + [("in_block", *sizes) for sizes in [(1, 8), (7, 24), (270, 32), (3, 40), (2, 64)]]
    + [("in_block", *sizes) for sizes in [(11, 72), (3, 80), (4, 96), (701, 104), (5, 128)]]
    + [
        ("persistent", *sizes)
        for sizes in [(11, 72), (75, 264), (37, 512), (101, 632), (150, 520), (270, 520)]
    ]
    + [("wide", *sizes) for sizes in [(3, 72), (21, 1000), (9, 1832)]]
    + [
        ("hopper", *sizes)
        for sizes in [
            (3, 8),
            (11, 136),
            (21, 1160),
            (70, 1536),
            (75, 1160),
            (203, 776),
            (900, 264),
            (37, 2040),
        ]
    ]
    + [("resident", *sizes) for sizes in [(11, 40), (2500, 64), (300, 136), (1100, 256), (75, 392)]]
    + [("sliced", *sizes) for sizes in [(11, 40), (300, 136), (2100, 200), (7000, 376)]],
)
@pytest.mark.parametrize("gates", [3, 4])
def test_whole_sequence_kernels_match_the_cpu(gates, path, batch, units, dtype, card):
    """The bare operators, so that a sanitizer meets no cuBLAS."""
    steps = 35 if path == "in_block" and batch < 12 else 4
    shapes = (
        (steps, batch, gates * units),
        (gates * units, units),
        (gates * units,),
        (batch, units),
        (batch, units),
    )
    inputs = [torch.randn(shape).to(dtype) for shape in shapes] + list(torch.rand(2, steps, batch) < 0.2)
    inputs[1] /= units**0.5
    inputs[4] = inputs[4] if gates == 4 else None
    grad = torch.randn(steps, batch, units).to(dtype)

    def run(device, dtype):
        *given, grad_h = [
            x if x is None else x.to(device, dtype if x.is_floating_point() else None)
            for x in (*inputs, grad)
        ]
        h, _, _, c, hidden = torch.ops.nearops_rnn.sequence(*given, False, True)
        saved = h, c if gates == 4 else None, hidden
        grads = torch.ops.nearops_rnn.sequence_backward(*given, *saved, grad_h, None, None, False, True)
        return [x.cpu().float() for x in (h, *grads)]

    with rnn.force_path(path if is_taken(path, card, gates, units, dtype) else "general"):
        actual = run("cuda", dtype)
    torch.testing.assert_close(actual, run("cpu", torch.float32), rtol=0.01, atol=0.02)


THIN_STEPS = [
    (1, 8, 8, 1),
    (37, 584, 72, 2),
    (64, 40, 600, 1),
    (19, 301, 77, 2),
    (2, 3, 136, 1),
    (77, 8, 456, 1),
]
STAGED_STEPS = [(333, 8, 8, 1), (321, 296, 72, 2), (384, 40, 296, 1)]


@pytest.mark.cuda
@pytest.mark.kernels
@for_dtypes(torch.float32, torch.bfloat16)
@pytest.mark.parametrize(
    ("steps", "batch", "inputs", "units", "ways"),
    [(steps, *sizes) for steps in (1, 2, 3) for sizes in THIN_STEPS]
    + [(steps, *sizes) for steps in (1, 2) for sizes in STAGED_STEPS],
)
@every_kind
def test_a_lone_step_is_one_kernel(monkeypatch, kind, steps, batch, inputs, units, ways, dtype, card):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    module = getattr(rnn, kind)(inputs, units, bidirectional=ways == 2).requires_grad_(False)
    x, reset = torch.randn(steps, batch, inputs), torch.rand(steps, batch) < 0.3 if ways == 1 else None

    def two_calls(device, dtype):
        first = module.to(device, dtype)(x.to(device, dtype))
        second = module(x.to(device, dtype), first[1], reset=None if reset is None else reset.to(device))
        return [result.cpu().float() for result in tree_leaves([first, second])]

    with rnn.trace_kernels() as kernels:
        actual = two_calls("cuda", dtype)
    assert (kernels == ["layer/lone_step"] * 2 * ways * steps) == (card.architecture >= 80)
    torch.testing.assert_close(actual, two_calls("cpu", torch.float32), rtol=0.01, atol=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("ways", [1, 2])
@every_kind
def test_the_gradients_of_a_lone_step_of_many_rows(monkeypatch, kind, ways, card):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    module = getattr(rnn, kind)(40, 72, bidirectional=ways == 2)
    x, lengths = torch.randn(1, 333, 40), torch.arange(333) % 5 > 0
    with torch.no_grad():
        state = module(x)[1]

    def run(device):
        first = tree_map(lambda part: part.to(device), state)
        outputs = module.to(device)(x.to(device), first, lengths=lengths.long())
        return [result.cpu() for result in with_gradients(module, outputs)]

    with rnn.trace_kernels() as kernels:
        actual = run("cuda")
    assert kernels.count("layer/lone_step") == ways * (card.architecture >= 80)
    for found, expected in zip(actual, run("cpu"), strict=True):
        assert (found - expected).norm() <= 2e-3 * expected.norm()  # TF32


@pytest.mark.parametrize(("batch", "inputs", "units"), [(1, 3, 1), (2, 16, 8), (7, 45, 19), (8, 301, 130)])
@every_kind
def test_a_lone_step_of_few_rows_on_the_cpu(kind, batch, inputs, units):
    ours, theirs = twins(kind, inputs, units, bidirectional=True)
    x = torch.randn(1, batch, inputs)
    with torch.no_grad(), rnn.trace_kernels() as kernels:
        state = theirs(x)[1]
        assert_all_close(*(tree_leaves([module(x), module(x, state)]) for module in (ours, theirs)))
    assert sum(name.startswith("lone_step/") for name in kernels) == 8


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"bidirectional": True}, {"batch_first": True}], ids=str
)
@every_kind
def test_a_lone_step_of_several_layers(device, kind, options):
    ours, theirs = twins(kind, 5, 8, 3, device=device, **options)
    x, states = torch.randn((4, 1, 5) if "batch_first" in options else (1, 4, 5), device=device), [None] * 2
    with torch.no_grad():
        for _ in range(2):
            results = [module(x, state) for module, state in zip((ours, theirs), states, strict=True)]
            assert_all_close(*map(tree_leaves, results))
            states = [state for _, state in results]
        if not options:
            reset = torch.tensor([[True, False, False, True]], device=device)
            kept = tree_map(lambda state: state * ~reset[..., None], states[1])
            assert_all_close(tree_leaves(ours(x, states[0], reset=reset)), tree_leaves(theirs(x, kept)))
    assert all(state._base is None for state in tree_leaves(states[0]))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("batch", "units", "both_ways"),
    [
        (16, 32, False),
        (16, 64, True),
        (301, 101, True),
        (16, 256, False),
        (128, 256, False),
        (200, 256, True),
        (600, 256, True),
        (16, 1024, False),
        (5, 1536, False),
        (300, 1024, True),
    ],
)
@every_kind
def test_many_repeats_beside_other_work(kind, batch, units, both_ways):
    """A race would change a bit sooner or later, and a deadlock would never return."""
    module = getattr(rnn, kind)(units, units, bidirectional=both_ways, device="cuda", dtype=torch.bfloat16)
    x, busy = torch.randn(50, batch, units, device="cuda").bfloat16(), torch.randn(2048, 2048, device="cuda")
    first, streams = with_gradients(module, module(x)), [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for _ in range(100):
        with torch.cuda.stream(streams[0]):
            busy @ busy
        with torch.cuda.stream(streams[1]), torch.no_grad():
            module(x)
        assert all(map(torch.equal, with_gradients(module, module(x)), first))


@for_dtypes(torch.float32, torch.float64)
@pytest.mark.parametrize("units", [8, 16, 24, 32, 64, 192, 264])
def test_every_width_of_panel_on_the_cpu(units, dtype):
    for case in sequences("panels", 4, 3, units):
        assert_runs_correctly(case, "cpu", dtype)


@pytest.mark.parametrize("options", [{}, {"bidirectional": True}], ids=str)
def test_a_nan_in_a_first_step_spoils_one_column_of_the_projection(device, options):
    module = rnn.LSTM(5, 6, proj_size=3, device=device, **options)
    x, count = torch.randn(4, 2, 5, device=device), 1 + module.bidirectional
    h, c = torch.randn(count, 2, 3, device=device), torch.randn(count, 2, 6, device=device)
    c[:, 1, 4] = torch.nan
    if module.bidirectional:
        out = module(x, (h, c), lengths=[4, 1])[0]
    else:
        out = module(x, (h, c), reset=(torch.arange(4, device=device) == 1)[:, None].expand(4, 2))[0]
    projections = [weight for name, weight in module.named_parameters() if "_hr" in name]
    for grad in torch.autograd.grad(out, projections, torch.ones_like(out)):
        assert grad.isnan().any(0).tolist() == [unit == 4 for unit in range(6)]


def test_a_nan_does_not_reach_the_weights_through_idle_steps(device):
    module, x = rnn.LSTM(5, 6, device=device), torch.randn(3, 2, 5, device=device)
    h, c = torch.randn(2, 1, 2, 6, device=device)
    c[0, 1, 4] = torch.nan
    out = module(x, (h, c), lengths=[3, 1])[0]
    (grad,) = torch.autograd.grad(out, module.weight_hh_l0, torch.ones_like(out))
    assert grad.isnan().any(1).tolist() == [row % 6 == 4 for row in range(24)]


def counter(kind, units, device, dtype=None):
    """An LSTM whose gates are open, and whose cell state grows by 1/512 a step."""
    module = getattr(rnn, kind)(1, units, device=device, dtype=dtype).requires_grad_(False)
    for parameter in module.parameters():
        parameter.zero_()
    parameter.copy_(torch.tensor([30, 30, 1 / 512, 30]).repeat_interleave(units))
    return module


def test_a_cell_state_is_not_rounded_under_autocast(device):
    cell, x, state = counter("LSTMCell", 4, device), torch.zeros(2, 1, device=device), None
    with torch.autocast(device, torch.bfloat16):
        for _ in range(512):
            state = cell(x, state)
    torch.testing.assert_close(state[1], torch.ones(2, 4, device=device), rtol=0, atol=1e-4)


@pytest.mark.parametrize("general", [False, True], ids=["tuned", "general"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_sequence_carries_its_state_in_float32(device, general, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    module, x = counter("LSTM", 8, device, dtype), torch.zeros(512, 2, 1, device=device, dtype=dtype)
    first = torch.zeros(1, 2, 8, device=device, dtype=dtype, requires_grad=True)
    with rnn.general_kernels(general):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            out, (_, c) = module(x, (first.detach(), first))
        (grad,) = torch.autograd.grad(out.sum(), first)
    assert (c - 1).abs().max() < 2**-8
    slope = (1 - (torch.arange(1, 513) / 512).tanh() ** 2).sum()  # the gradient's own sum is carried too
    assert (grad.cpu() / slope - 1).abs().max() < 2**-7


@pytest.mark.parametrize("convert", [np.array, np.float32, np.uint8, torch.Tensor, torch.ShortTensor, list])
def test_lengths_and_resets_of_other_types(device, convert):
    module, x = rnn.GRU(5, 6, device=device), torch.randn(2, 3, 5, device=device)
    lengths, reset = [2, 0, 1], [[0, 0, 1], [1, 0, 0]]
    expected = module(x, lengths=torch.tensor(lengths), reset=torch.tensor(reset, device=device).bool())
    flags = convert(reset).to(device) if torch.is_tensor(convert(reset)) else convert(reset)
    assert_all_close(module(x, lengths=convert(lengths), reset=flags), expected)


def test_a_compiled_module_follows_the_tf32_switch(monkeypatch):
    monkeypatch.setattr(
        rnn._direction, "uses_tf32", lambda x: rnn._direction._allows_tf32()
    )  # on the CPU too
    graphs = []
    module = torch.compile(
        rnn.GRU(5, 6), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for allowed in (False, True, False):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        module(torch.ones(2, 3, 5))
    calls = [node for graph in graphs for node in graph.graph.nodes if "layer" in str(node.target)]
    assert [call.args[-2] for call in calls] == [False, True]


@every_kind
def test_packed_sequences_of_very_different_lengths_are_not_padded(device, kind):
    ours, theirs = twins(kind, 3, 4, 2, bidirectional=True, device=device)
    lengths = [5] * 60 + [300, 40] + [2] * 30
    packed = pack_sequence([torch.randn(n, 3, device=device) for n in lengths], enforce_sorted=False)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        actual = ours(packed)
    assert max(sizes) < 5 * sum(lengths) * 4 * 4  # padded, the gates would have 40 times their size
    assert_all_close(with_gradients(ours, actual), with_gradients(theirs, theirs(packed)))


@pytest.mark.parametrize("folds", [False, True])
def test_both_ways_to_project_agree_with_resets_and_lengths(monkeypatch, folds):
    monkeypatch.setattr(rnn._direction, "_folding_pays", lambda *_: folds)
    layer, x, reset = rnn.LSTM(3, 6, 2, proj_size=2), torch.randn(5, 4, 3), torch.rand(5, 4) < 0.3
    hx, lengths = (torch.randn(2, 4, 2), torch.randn(2, 4, 6)), torch.tensor([5, 0, 2, 4])
    expected = by_steps(layer, x, hx, reset, lengths, **dict(layer.named_parameters()))
    actual = layer(x, hx, reset=reset, lengths=lengths)
    assert_all_close(with_gradients(layer, actual), with_gradients(layer, expected))


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_layer_norm_cell_modules(device, kind):
    cell, x = getattr(rnn, f"LayerNorm{kind}Cell")(3, 5, device=device), torch.randn(4, 3, device=device)
    weight_ih, weight_hh, *norms = cell.parameters()
    assert [int(norm[0]) for norm in norms] == ([1, 0] if kind == "GRU" else [1, 1, 0, 1, 0])
    hx = cell(x)
    if kind == "GRU":
        expected = reference.layer_norm_gru_cell(x @ weight_ih.T + hx @ weight_hh.T, hx, *norms)
    else:
        expected = reference.layer_norm_lstm_cell(x @ weight_ih.T, hx[0] @ weight_hh.T, hx[1], *norms)
    assert_all_close(tree_leaves(cell(x, hx)), tree_leaves(expected))
    assert_all_close(tree_leaves(cell(x[0])), [state[0] for state in tree_leaves(hx)])


def test_a_layer_norm_survives_a_large_mean(device):
    gates, hx = torch.randint(-8, 8, (2, 48), device=device) / 8, torch.randn(2, 16, device=device)
    gates = gates - gates.flip(1)  # whose mean is exactly 0
    assert_close(rnn.layer_norm_gru_cell(gates + 4096, hx), rnn.layer_norm_gru_cell(gates, hx))
