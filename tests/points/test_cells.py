import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nearops import points
from nearops.points import reference
from tests.contract.compare import assert_all_close

from .rooms import room

SIZES = st.lists(st.integers(0, 60), min_size=1, max_size=4)


@given(sizes=SIZES, dims=st.integers(1, 5), size=st.sampled_from([0.05, 0.3, 7.0]))
def test_voxelize(device, sizes, dims, size):
    xyz, offset = torch.randn(sum(sizes), dims), torch.tensor(sizes).cumsum(0)
    actual = points.voxelize(xyz.to(device), size, offset.to(device))
    assert_all_close([x.cpu() for x in actual], reference.voxelize(xyz, size, offset))


def test_voxelize_a_batch(device):
    xyz = torch.rand(3, 20, 2, device=device)
    cell, ends = points.voxelize(xyz, 0.4)
    assert_all_close([cell.flatten(), ends], points.voxelize(xyz.flatten(0, 1), 0.4, [20, 40, 60]))
    assert torch.equal(
        points.pool(xyz, cell, ends[-1]), points.pool(xyz.flatten(0, 1), cell.flatten(), ends[-1])
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("origin", [None, 0, [4e6 - 0.01, 0.0], [[4e6, 4e6]]], ids=str)
def test_voxelize_map_coordinates(device, dtype, origin):
    """From 0, the cells' numbers are past what float32 can count."""
    xyz = (4e6 + torch.arange(64, dtype=torch.float64)[:, None].expand(64, 2) / 4).to(device, dtype)
    assert points.voxelize(xyz, 0.1, origin=origin)[0].tolist() == list(range(64))


def test_voxelize_from_an_origin(device):
    xyz = torch.tensor([[-0.1], [0.1], [0.4], [0.6]], device=device)
    assert points.voxelize(xyz, 0.5, origin=0.0)[0].tolist() == [0, 1, 1, 2]
    assert points.voxelize(xyz, 0.5, [2, 4], origin=[[-0.2], [0.0]])[0].tolist() == [0, 0, 1, 2]
    assert points.voxelize(xyz * 0 + 3, 1e-9)[0].tolist() == [0] * 4


def test_maxima_that_tie_share_the_gradient(device):
    x = torch.tensor([[0.0], [0], [-1], [-torch.inf]], device=device, requires_grad=True)
    out = points.pool(x, [0, 0, 0, 2], 3)
    assert out.flatten().tolist() == [0, 0, -torch.inf]
    assert torch.autograd.grad(out[0], x)[0].flatten().tolist() == [0.5, 0.5, 0, 0]


def test_cells_out_of_range_are_left_out_unchecked(device):
    x = torch.ones(3, 1, device=device)
    for reduce in ("max", "mean", "sum"):
        assert points.pool(x, [-7, 1, 2], 2, reduce, check=False).flatten().tolist() == [0, 1]


def dense_pairs(xyz, offset, sparse, window, shifted):
    def same(x):
        return (x[:, None] == x).all(2)

    def same_cell(size):
        return same(((xyz - xyz.amin(0) + shifted * size / 2) / torch.tensor(size)).floor())

    is_sparse = torch.isin(torch.arange(len(xyz)), sparse)
    cloud = torch.searchsorted(offset, torch.arange(len(xyz)), right=True)[:, None]
    return (same(cloud) & (same_cell(window) | (same_cell(2 * window) & is_sparse))).nonzero()


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("kind", ["room", "duplicates", "map"])
def test_stratified_edges(device, kind, shifted):
    xyz = {"room": room(900, 0), "duplicates": torch.ones(900, 3), "map": 4e6 + 3 * torch.rand(900, 3)}[kind]
    offset, sparse = torch.tensor([500, 500, 900]), torch.randperm(900)[:120]
    on_device = (x.to(device) for x in (xyz, offset, sparse))
    edges, table_index = points.stratified_edges(*on_device, 0.16, 0.01, shifted=shifted)
    edges = edges.to("cpu")
    query, key = edges.query_index.long(), edges.key_index.long()
    pairs = torch.stack([query, key], 1)[(query * 900 + key).argsort()]
    assert torch.equal(pairs, dense_pairs(xyz, offset, sparse, 0.16, shifted))
    assert torch.equal(query, torch.repeat_interleave(edges.offsets.diff()))
    gaps = ((xyz[query] - xyz[key]) * 1e5).round() / 1e5
    assert torch.equal(table_index.cpu(), ((gaps + 0.32 - 1e-4) / 0.01).int().clamp(0, 63))


@pytest.mark.parametrize("count", [0, 5])
def test_stratified_edges_with_no_sparse_points(device, count):
    edges, table_index = points.stratified_edges(torch.ones(count, 3, device=device), None, [], 1, 0.5)
    assert (len(edges), edges.num_queries, table_index.shape) == (count**2, count, (count**2, 3))


@pytest.mark.parametrize("offset", [[20, 50], [40, 10], [-5, 10**7]], ids=str)
def test_unchecked_nonsense_stays_in_bounds(device, offset):
    xyz = 1e30 * torch.rand(50, 3, device=device)
    xyz[::7], xyz[3::11, 0] = torch.nan, torch.inf
    cell = points.voxelize(xyz, 0.1, offset, check=False)[0]
    edges, rows = points.stratified_edges(xyz, offset, [-3, 4, 99], 0.2, 0.1, num_edges=300, check=False)
    assert ((cell >= -1) & (cell < 50)).all() and len(edges) == len(rows) == 300


XYZ = torch.tensor([[0.0, 0, 0], [1e7, 1e7, 1e7]])


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: points.voxelize(XYZ, 1e-3), ValueError, "size is too small for so wide a cloud"),
        (lambda: points.voxelize(XYZ[:, :1], 1e-10), ValueError, "size is too small for so wide a cloud"),
        (lambda: points.voxelize(XYZ, 0), ValueError, "size must be positive and finite"),
        (lambda: points.voxelize(XYZ * torch.nan, 1), ValueError, "xyz must be finite"),
        (lambda: points.voxelize(XYZ, 1, []), ValueError, "offset must hold"),
        (lambda: points.voxelize(XYZ, 1, [1]), ValueError, "offset must hold"),
        (lambda: points.voxelize(XYZ, 1, origin=[0, 0]), ValueError, "origin must have shape"),
        (lambda: points.voxelize(XYZ, 1, origin=torch.inf), ValueError, "origin must be finite"),
        (lambda: points.stratified_edges(XYZ, [2], [0], 1e-3, 1e-3), ValueError, "window is too small"),
        (lambda: points.stratified_edges(XYZ, [2], [2], 1e5, 1e4), IndexError, "sparse_index must be in"),
        (lambda: points.stratified_edges(XYZ, [2], [0], 1e5, 1e4, num_edges=3), ValueError, "must be 2"),
    ],
)
def test_bad_input(call, error, match):
    with pytest.raises(error, match=match):
        call()
