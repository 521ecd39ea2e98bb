import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nearops import points
from nearops.points import reference
from tests.contract.compare import assert_all_close

from .rooms import room


def awkward_cloud(kind, count):
    xyz = torch.rand(count, 3)
    if kind == "duplicates":
        xyz[torch.rand(count) < 0.7] = 0.25
    elif kind == "outliers":
        xyz[:: count // 3] *= 1e12
    elif kind == "uneven":
        xyz = (xyz - 0.5) * torch.rand(count, 1) ** 12
    elif kind == "line":
        xyz = torch.arange(count)[:, None] * torch.tensor([1.0, 0, 0])
    elif kind == "one point":
        xyz[:] = 3
    return xyz


KINDS = ["uniform", "duplicates", "outliers", "uneven", "line", "one point"]


def ends(*sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0)


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("kind", KINDS)
def test_tuned_searches_match_the_cpu(kind):
    """For the sanitizers: each tuned kernel, on the least that it takes."""
    cloud = awkward_cloud(kind, 4400)

    def run(device):
        xyz = cloud.to(device)
        offset, few, own = ends(4200, 200, device=device), ends(24, 8, device=device), xyz[:2100]
        samples = points.farthest_point_sample(xyz, offset, few)
        found = [samples, points.farthest_point_sample(own, ends(2000, 100, device=device), few)]
        for k in (16, 40):
            found += points.knn(xyz, xyz[samples], k, offset, few)
        return [x.cpu() for x in (*found, *points.knn(own, own, 3))]

    with points.trace_kernels() as kernels:
        actual = run("cuda")
    assert set(kernels) >= {"sample/rounds", "sample/registers", "knn/tree", "own_neighbors/tree"}
    assert_all_close(actual, run("cpu"))


@pytest.mark.parametrize("kind", KINDS)
def test_exact_on_awkward_clouds(device, kind):
    xyz = awkward_cloud(kind, 9000).to(device)
    offsets = ends(4500, 4500, device=device), ends(1200, 100, device=device)
    samples = points.farthest_point_sample(xyz, *offsets)
    assert torch.equal(samples.cpu(), reference.farthest_point_sample(xyz.cpu(), *(x.cpu() for x in offsets)))
    for k in (1, 16, 1030):
        arguments = xyz, xyz[samples[1170:1230]], k, offsets[0], ends(30, 30, device=device)
        assert_all_close(points.knn(*arguments), reference.knn(*arguments))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cloud_as_its_own_queries(device, kind):
    xyz, offset = awkward_cloud(kind, 2500).to(device), ends(1300, 0, 7, 1193, device=device)
    expected = reference.knn(xyz, xyz, 33, offset, offset)
    for k in (1, 11, 32, 33):
        assert_all_close(points.knn(xyz, xyz, k, offset, offset), [x[:, :k] for x in expected])
    arguments = xyz, xyz, 0.1, 11, offset, offset
    assert_all_close(
        points.ball_query(*arguments, order="distance"), reference.ball_query(*arguments, order="distance")
    )


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("kind", KINDS)
def test_scans_match_the_cpu(kind, card):
    """Clouds of queries end inside a warp, and between the two lanes of a pair."""
    cloud = awkward_cloud(kind, 8400)

    def run(device):
        xyz, query = cloud[:1400].to(device), cloud.to(device)
        offsets = ends(1100, 0, 7, 293, device=device), ends(4001, 3, 129, 4267, device=device)
        found = (
            *points.knn(xyz, query, 1, *offsets),
            *points.ball_query(xyz, query, 0.1, 5, *offsets, order="index"),
        )
        return [x.cpu() for x in found]

    with points.trace_kernels() as kernels:
        actual = run("cuda")
    assert (set(kernels) >= {"knn/scan", "ball/scan"}) == (card.architecture >= 80)
    assert_all_close(actual, run("cpu"))


@given(
    sizes=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 40)), min_size=1, max_size=4),
    k=st.integers(1, 40),
)
def test_random_batches(device, sizes, k):
    offset, query_offset = (ends(*column, device=device) for column in zip(*sizes, strict=True))
    xyz, query = (
        torch.randint(4, (int(last[-1]), 3), device=device).float() for last in (offset, query_offset)
    )
    assert_all_close(
        points.knn(xyz, query, k, offset, query_offset), reference.knn(xyz, query, k, offset, query_offset)
    )
    samples = ends(*(wanted if size else 0 for size, wanted in sizes), device=device)
    assert torch.equal(
        points.farthest_point_sample(xyz, offset, samples),
        reference.farthest_point_sample(xyz, offset, samples),
    )


@pytest.mark.parametrize("kind", KINDS[1:])
def test_search_does_not_become_quadratic(device, kind):
    def seconds(xyz):
        start = time.perf_counter()
        points.knn(xyz, xyz, 8)[0].sum().item()
        return time.perf_counter() - start

    count = 1_400_000 if device == "cuda" else 150_000
    even, awkward = (awkward_cloud(name, count).to(device) for name in ("uniform", kind))
    assert min(seconds(awkward) for _ in range(2)) < 20 * seconds(
        even
    )  # a quadratic one takes 100 times as long


@pytest.mark.cuda
def test_cpu_and_cuda_give_the_same_indices():
    xyz = torch.cat([room(60000, 3), room(60000, 3)[:20000]])

    def run(device):
        cloud = xyz.to(device)
        samples = points.farthest_point_sample(cloud, ends(80000, device=device), ends(20000, device=device))
        return samples.cpu(), points.knn(cloud, cloud, 16)[0].cpu()

    assert all(map(torch.equal, run("cpu"), run("cuda")))


@pytest.mark.kernels
@pytest.mark.parametrize("offset", [[4200, 4500], [4400, 20], [-5, 10**7]], ids=str)
def test_unchecked_nonsense_never_hangs(device, offset):
    xyz = torch.rand(4500, 3, device=device)
    xyz[::7], xyz[3::11, 0] = torch.nan, torch.inf
    offset, few = torch.tensor(offset, device=device), ends(40, 40, device=device)
    with points.trace_kernels() as kernels:
        samples = points.farthest_point_sample(xyz, offset, few, num_samples=80, check=False)
        index = points.knn(xyz, xyz[:80], 5, offset, few, check=False)[0]
        own = points.knn(xyz, xyz, 5, offset, offset, check=False)[0]
    assert device == "cpu" or {"rounds", "tree"} <= {name.partition("/")[2] for name in kernels}
    assert all(((found >= -1) & (found < 4500)).all() for found in (samples, index, own))


def test_padding_and_patches(device):
    xyz, offset = torch.rand(22, 3, device=device), ends(20, 2, device=device)
    index, distance = points.knnquery(4, xyz, None, offset, offset)
    assert index[21].tolist() == [21, 20, 20, 20] and distance[21, 2:].tolist() == [1e5, 1e5]
    patches, patch_offset = points.Divide2Patch(4, xyz, offset, return_offset=True, anchor_scale=2)
    assert patch_offset.tolist() == [10, 11]
    assert torch.equal(patches, index[reference.farthest_point_sample(xyz, offset, patch_offset)])


@pytest.mark.parametrize("kind", [*KINDS, "map"])
def test_balls_on_awkward_clouds(device, kind):
    xyz = (4e6 + 8 * torch.rand(5000, 3) if kind == "map" else awkward_cloud(kind, 5000)).to(device)
    radius, query = 0.6 if kind == "map" else 0.1, xyz[2480:2520]
    offsets = ends(2500, 0, 2500, device=device), ends(20, 0, 20, device=device)
    for order in ("distance", "index"):
        arguments = xyz, query, radius, 33, *offsets
        assert_all_close(
            points.ball_query(*arguments, order=order), reference.ball_query(*arguments, order=order)
        )
    assert_edges_are_balls(xyz, query, radius, *offsets)


def assert_edges_are_balls(xyz, query, radius, *offsets):
    index = reference.ball_query(xyz, query, radius, len(xyz) + 1, *offsets, order="index")[0]
    edges = points.Edges.from_radius(xyz, query, radius, *offsets)
    expected = points.Edges.from_neighbors(index, len(xyz))
    assert edges.num_keys == len(xyz)
    for name in ("query_index", "key_index", "offsets"):
        assert torch.equal(getattr(edges, name), getattr(expected, name)), name


@given(
    sizes=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 40)), min_size=1, max_size=3),
    dims=st.sampled_from([1, 2, 3, 4, 9, 35]),
    k=st.integers(1, 70),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    ties=st.booleans(),
)
def test_any_dimension(device, sizes, dims, k, dtype, ties):
    offsets = [ends(*column, device=device) for column in zip(*sizes, strict=True)]
    xyz, query = (3 * torch.rand(int(last[-1]), dims, dtype=dtype, device=device) for last in offsets)
    xyz, query, radius = *(x.floor() if ties else x for x in (xyz, query)), dims**0.5
    assert all(map(torch.equal, points.knn(xyz, query, k, *offsets), reference.knn(xyz, query, k, *offsets)))
    for order in ("distance", "index"):
        found = (
            module.ball_query(xyz, query, radius, k, *offsets, order=order) for module in (points, reference)
        )
        assert all(map(torch.equal, *found))
    assert_edges_are_balls(xyz, query, radius, *offsets)
    assert_all_close(
        points.chamfer_distance(xyz, query, *offsets), reference.chamfer_distance(xyz, query, *offsets)
    )
    samples = ends(*(wanted if size else 0 for size, wanted in sizes), device=device)
    for start in (None, offsets[0] - 1):
        found = (
            module.farthest_point_sample(xyz, offsets[0], samples, start=start)
            for module in (points, reference)
        )
        assert torch.equal(*found)


@pytest.mark.parametrize("shape", [(3, 50, 3), (2, 4, 5), (0, 6, 3), (2, 0, 2)], ids=str)
def test_a_batch_is_its_clouds_one_by_one(device, shape):
    xyz, query = torch.rand(shape, device=device), torch.rand(shape[0], 7, shape[2], device=device)
    count = min(shape[1], 5)
    for function in (
        lambda a, b: points.knn(a, b, 6),
        lambda a, b: points.knn(a, a, 6),
        lambda a, b: points.ball_query(a, b, 0.5, 6, order="index"),
        points.chamfer_distance,
        lambda a, b: [points.farthest_point_sample(a, num_samples=count)],
        lambda a, b: [points.farthest_point_sample(a, num_samples=count, start=3)],
    ):
        results = function(xyz, query)
        assert all(len(x) == len(xyz) for x in results)
        for i in range(len(xyz)):
            assert_all_close([x[i] for x in results], function(xyz[i], query[i]))


def test_each_cloud_of_a_batch_has_its_own_start(device):
    samples = points.farthest_point_sample(torch.rand(3, 9, 3, device=device), num_samples=2, start=[8, 0, 4])
    assert samples[:, 0].tolist() == [8, 0, 4]


@pytest.mark.kernels
@pytest.mark.parametrize("size", [5000, 8192])
def test_sampling_many_clouds_of_a_middle_size(device, size):
    xyz = torch.rand(40, size, 3)
    expected = reference.farthest_point_sample(xyz[-1], torch.tensor([size]), torch.tensor([50]))
    assert torch.equal(points.farthest_point_sample(xyz.to(device), num_samples=50)[-1].cpu(), expected)


def test_chamfer_distance_from_an_empty_cloud_has_no_gradient(device):
    a, b = (torch.rand(count, 3, device=device, requires_grad=True) for count in (5, 2))
    distances = points.chamfer_distance(a, b, [3, 5], [0, 2])[0]
    (grad,) = torch.autograd.grad(distances.sum(), a)
    assert distances[:3].isposinf().all() and not grad[:3].any() and grad[3:].all()


def test_a_promised_number_of_edges(device):
    xyz = torch.arange(4.0, device=device)[:, None]
    keys = [0, 1, 0, 1, 2, 1, 2, 3, 2, 3]
    with pytest.raises(ValueError, match="num_edges must be 10"):
        points.Edges.from_radius(xyz, xyz, 1.5, num_edges=12)
    assert points.Edges.from_radius(xyz, xyz, 1.5, num_edges=10).key_index.tolist() == keys
    roomy = points.Edges.from_radius(xyz, xyz, 1.5, num_edges=12, check=False)
    ones = torch.ones(4, 1, 1, device=device)
    assert points.edge_sum(ones.new_ones(12, 1), ones, roomy).flatten().tolist() == [2, 3, 3, 2]


def test_offsets(device):
    batch = torch.tensor([1, 1, 3], device=device)
    assert points.offsets(batch).tolist() == [0, 2, 2, 3]
    assert points.offsets(batch.int(), 5).tolist() == [0, 2, 2, 3, 3]
    assert points.offsets(batch[:0]).tolist() == [] and points.offsets([0, 0]).tolist() == [2]
    with pytest.raises(IndexError, match=r"batch must be in \[0, 3\)"):
        points.offsets(batch, 3)
    with pytest.raises(ValueError, match="batch must ascend"):
        points.offsets(batch.flip(0))
