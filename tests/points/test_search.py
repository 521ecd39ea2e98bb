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
