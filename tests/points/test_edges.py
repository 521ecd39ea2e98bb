import pytest
import torch
from torch.utils import _pytree as pytree

from nearops import points
from nearops.points import Edges, reference
from tests.contract.compare import assert_all_close, assert_close, assert_correct

from .cases import CASES, over_edges


def test_one_query_with_100000_edges(device):
    own = torch.cat([torch.randint(50, (3000,)), torch.full((100_000,), 20)])
    for case in over_edges("huge", 50, 400, 2, 8, own):
        inputs = case.make(device, torch.float64)
        assert_correct(case, inputs, case.run(inputs))


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize(
    ("queries", "count", "launches"), [(700, 9000, 1), (9000, 50, 1), (700, 150_000, 2), (100_000, 50, 2)]
)
def test_a_small_graph_takes_one_launch(queries, count, launches):
    own, other = torch.randint(queries, (count,)), torch.randint(90, (count,))
    own[: count // 3] = 5
    inputs = torch.randn(queries, 2, 16), *torch.randn(2, 90, 2, 16)
    edges = Edges(own, other, queries, 90)
    with points.trace_kernels() as kernels:
        actual = points.edge_attention(*(x.cuda() for x in inputs), edges.to("cuda"))
    assert len(kernels) == launches, kernels
    assert_close(actual.cpu(), reference.edge_attention(*(x.double() for x in inputs), edges).float())


@pytest.mark.kernels
def test_no_edges(device):
    for case in over_edges("none", 4, 3, 2, 8, torch.zeros(0, dtype=torch.int64)):
        assert not any(result.any() for result in case.run(case.make(device)).values()), case.name


@pytest.mark.parametrize("extreme", [-torch.inf, 1e30])
def test_softmax_groups_stay_apart(device, extreme):
    own = torch.arange(200, device=device) // 40
    edges, scores = Edges(own, own, 5, 5), torch.randn(200, 2, device=device)
    expected = reference.edge_softmax(scores, edges)
    scores[own == 2], expected[own == 2] = extreme, 0 if extreme < 0 else 1 / 40
    assert_close(points.edge_softmax(scores, edges), expected)
    zeros, values = torch.zeros(5, 2, 4, device=device), torch.randn(5, 2, 4, device=device)
    assert_close(
        points.edge_attention(zeros, zeros, values, edges, bias=scores),
        reference.edge_sum(expected, values, edges),
    )


@pytest.mark.kernels
@pytest.mark.parametrize("wrong", [-1, 10**6, 2**32 + 1])
@pytest.mark.parametrize(
    ("name", "index"),
    [("edge_attention-tables", index) for index in ("query_index", "key_index", "table_index")]
    + [("attention_step2_with_rel_pos_value", index) for index in ("index0", "index1", "rel_idx")]
    + [("attention_step1", "index0"), ("dot_prod_with_idx", "rel_idx"), ("edge_softmax", "query_index")],
)
def test_unchecked_index_out_of_range_contributes_nothing(device, name, index, wrong):
    (case,) = (case for case in CASES if case.name == f"{name}-sorted")
    inputs = case.make(device)
    count = len(inputs[index])
    keep = torch.arange(count, device=device) < count - 70
    fewer = {key: x[keep] if len(x) == count else x for key, x in inputs.items()}
    inputs[index][~keep] = wrong
    expected = case.expected(fewer)
    for key, result in case.run(inputs, check=False).items():
        if len(result) == count:
            assert not result[~keep].any(), key
        assert_close(result[keep] if len(result) == count else result, expected[key], key)


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("shuffled", [False, True])
def test_keys_that_overflow_l2(shuffled, card):
    """The backward pass then takes the queries in an order of its own."""
    keys = card.l2_bytes // (4 * 4 * 128) + 77
    queries, count = keys - 1000, 8 * keys + 5
    own = torch.randint(queries // 2, (count,), device="cuda") * 2  # the odd ones have no edge
    own[:3000], own[3000:3050] = 6, queries + 3
    own = own if shuffled else own.sort()[0]
    other = (own // 40 * 40 + torch.randint_like(own, 50)) * 7919 % keys
    other[::1000] = -1
    offsets = torch.searchsorted(own, torch.arange(queries + 1, device="cuda"))
    edges = (
        Edges(own, other, queries, keys, check=False)
        if shuffled
        else Edges.from_offsets(offsets, other, keys, check=False)
    )
    shapes = (queries, 2, 64), (keys, 2, 64), (keys, 2, 64), (count, 2)
    inputs = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
    grad = torch.randn(shapes[0], device="cuda")

    def gradients(function, edges, keep=slice(None)):
        return torch.autograd.grad(function(*inputs[:3], edges, bias=inputs[3][keep]), inputs, grad)

    with points.trace_kernels() as kernels:
        actual = gradients(points.edge_attention, edges)
    assert "place_edges" in kernels
    keep = (own < queries) & (other >= 0)
    expected = gradients(reference.edge_attention, Edges(own[keep], other[keep], queries, keys), keep)
    assert_all_close(actual, expected)


@pytest.mark.cuda
@pytest.mark.kernels
def test_grouping_rows_that_overflow_l2(card):
    """Their channels then go in two halves."""
    count = card.l2_bytes // (2 * 4 * 64) + 3
    rows, index = torch.randn(count, 64, device="cuda"), torch.randint(count, (count, 9), device="cuda")
    assert torch.equal(points.grouping(rows, index), rows[index])


def test_constructors_agree(device):
    index = torch.tensor([[2, -1, 0], [-1, -1, -1], [1, 1, 3]], device=device)
    keys = index[index >= 0]
    q, k = torch.randn(3, 2, 4, device=device), torch.randn(4, 2, 4, device=device)
    plain = Edges(torch.tensor([0, 0, 2, 2, 2], device=device), keys, 3, 4)
    for edges in [
        Edges.from_neighbors(index, 4),
        Edges.from_neighbors(index, 4, num_edges=5, check=False),
        Edges.from_offsets(torch.tensor([0, 2, 2, 5], device=device), keys, 4),
        pytree.tree_map(torch.clone, plain),
        plain.to("cpu").to(device),
    ]:
        assert (len(edges), edges.num_queries, edges.num_keys) == (5, 3, 4)
        assert_close(points.edge_attention(q, k, k, edges), reference.edge_attention(q, k, k, plain))
    with pytest.raises(IndexError, match="index must be in"):
        Edges.from_neighbors(index - 1, 4)


@pytest.mark.parametrize("check", [False, True])
def test_edges_keep_their_own_indices(device, check):
    own, other, offsets = (torch.tensor(x, device=device) for x in ([0, 0, 2], [1, 2, 0], [0, 2, 2, 3]))
    built = Edges(own, other, 3, 3, check=check), Edges.from_offsets(offsets, other, 3, check=check)
    x = torch.randn(3, 2, 4, device=device)
    expected = points.edge_attention(x, x, x, built[0])
    for index in (own, other, offsets):
        index.fill_(1)
    assert_all_close([points.edge_attention(x, x, x, edges) for edges in built], [expected] * 2)


def test_torch_load_takes_edges_by_default(tmp_path):
    edges = Edges([2, 0, 2], [1, 2, 0], 3, 4)
    torch.save({"edges": edges}, tmp_path / "edges.pt")
    loaded = torch.load(tmp_path / "edges.pt")["edges"]
    torch.testing.assert_close(vars(loaded), vars(edges))


def test_the_padding_of_knn_is_no_neighbour(device):
    xyz, feat = torch.rand(2, 3, device=device), torch.randn(2, 4, device=device)
    index = points.knn(xyz, xyz, 3)[0]
    grouped = points.queryandgroup(3, xyz, None, feat, index, [2], [2])
    assert not grouped[:, 2].any() and torch.equal(grouped[:, :2, 3:], feat[index[:, :2]])


def test_edges_pass_into_compiled_and_exported_code(device):
    class Model(torch.nn.Module):
        def forward(self, x, edges):
            return points.edge_attention(x, x, x, edges)

    x, edges = torch.randn(6, 2, 4, device=device), Edges(*torch.randint(6, (2, 30), device=device), 6, 6)
    models = (
        torch.compile(Model(), fullgraph=True, backend="aot_eager"),
        torch.export.export(Model(), (x, edges)).module(),
    )
    assert_all_close([model(x, edges) for model in models], [reference.edge_attention(x, x, x, edges)] * 2)


@pytest.mark.cuda
@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    count = 2**31 // 256 + 1000
    index = torch.arange(count, device="cuda")
    x = torch.randn(count, 2, 128, device="cuda")
    edges, last = Edges(index, index.flip(0), count, count), slice(-100, None)
    assert_close(points.edge_attention(x, x, x, edges)[last], x[:100].flip(0))
    assert_close(points.edge_dot(x, x, edges)[last], (x[last] * x[:100].flip(0)).sum(-1))
    rows = x.flatten(1).requires_grad_()
    grouped = points.grouping(rows, index[:, None])
    assert torch.equal(torch.autograd.grad(grouped, rows, grouped)[0][last], rows[last])
    ones = torch.ones(count, 1, 4, device="cuda")
    assert torch.equal(points.aggregation(rows, grouped, ones, index[:, None])[last], 2 * rows[last])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("depth", "skipped"), [(4, 0), (8, 0), (20, 0), (24, 0), (128, 0), (132, 0), (6, 0), (16, 1)]
)
@pytest.mark.parametrize("tables", ["none", "half", "mixed"])
def test_half_precision_attention_is_float32_rounded_once(device, dtype, depth, skipped, tables):
    edges = Edges(*torch.randint(50, (2, 700), device=device), 50, 50)
    index = torch.randint(9, (700, 3), device=device)
    features = torch.randn(skipped + 4 * 50 * 3 * depth, device=device).to(dtype)[skipped:]
    *inputs, grad = features.view(4, 50, 3, depth)
    kinds = {"none": [], "half": [dtype] * 3, "mixed": [dtype, torch.float32, dtype]}[tables]
    inputs += [torch.randn(9, 3, depth, 3, device=device).to(kind) / 8 for kind in kinds]

    def run(*given):
        leaves = [x.detach().requires_grad_() for x in given]
        named = dict(zip(["query_table", "key_table", "value_table"], leaves[3:], strict=False))
        out = points.edge_attention(*leaves[:3], edges, table_index=index, **named)
        return [out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))]

    for found, exact, like in zip(
        run(*inputs), run(*(x.float() for x in inputs)), [grad, *inputs], strict=True
    ):
        assert found.dtype == like.dtype
        torch.testing.assert_close(
            found.float(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5 * float(exact.detach().abs().max())
        )


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("depth", "skipped"), [(4, 0), (20, 0), (128, 0), (132, 0), (6, 0), (16, 1)])
@pytest.mark.parametrize("name", ["dot", "sum", "sum by float32 weights"])
def test_half_precision_products_are_float32_rounded_once(device, dtype, depth, skipped, name):
    edges = Edges(*torch.randint(50, (2, 700), device=device), 50, 50)
    features = torch.randn(skipped + 2 * 50 * 3 * depth, device=device).to(dtype)[skipped:]
    own, far = features.view(2, 50, 3, depth)
    scalars = torch.randn(700, 3, device=device).to(torch.float32 if "float32" in name else dtype)
    function, first, grad = (
        (points.edge_dot, own, scalars) if name == "dot" else (points.edge_sum, scalars, own)
    )

    def run(*given):
        leaves = [x.detach().requires_grad_() for x in given]
        out = function(*leaves, edges)
        return [out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))]

    for found, exact, like in zip(
        run(first, far), run(first.float(), far.float()), [grad, first, far], strict=True
    ):
        assert found.dtype == like.dtype
        torch.testing.assert_close(
            found.float(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5 * float(exact.detach().abs().max())
        )


@pytest.mark.cuda
def test_products_make_no_copy_of_half_precision(card):
    keys = torch.randn(20000, 4, 32, device="cuda", dtype=torch.bfloat16)
    edges = Edges(*torch.randint(100, (2, 1000), device="cuda"), 100, 20000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    points.edge_sum(points.edge_dot(keys[:100], keys, edges), keys, edges)
    assert (torch.cuda.max_memory_allocated() - before < keys.nbytes) == (card.architecture >= 80)


@pytest.mark.cuda
def test_attention_makes_no_copy_of_half_precision(card):
    q, k, v = torch.randn(3, 20000, 4, 32, device="cuda", dtype=torch.bfloat16)
    edges = Edges(*torch.randint(20000, (2, 1000), device="cuda"), 20000, 20000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    points.edge_attention(q, k, v, edges)
    assert (torch.cuda.max_memory_allocated() - before < 4 * q.nbytes) == (card.architecture >= 80)
