import functools
import types

import torch

from nearops import points
from nearops.points import Edges, reference
from tests.benchmarks.check import LIMIT_WITH_RELUS
from tests.benchmarks.row import Row, Workload, compiled

from . import usual_layers
from .cases import ORIGINALS
from .rooms import room, stratified_edges


def sample(xyz, offset, every):
    new_offset = (offset.diff(prepend=offset.new_zeros(1)) // every).cumsum(0)
    return points.farthest_point_sample(xyz, offset, new_offset), new_offset


@functools.cache
def rooms(device):
    """Two rooms, or one on the CPU."""
    clouds = [room(70000, seed) for seed in range(1 if device == "cpu" else 2)]
    return torch.cat(clouds).to(device), torch.tensor([len(cloud) for cloud in clouds], device=device).cumsum(
        0
    )


@functools.cache
def stage(device, number):
    """The edges and tables of Stratified Transformer's attention, after `number` samplings to a quarter."""
    xyz, offset = rooms(device)
    for _ in range(number):
        index, offset = sample(xyz, offset, 4)
        xyz = xyz[index]
    batch = torch.bucketize(torch.arange(len(xyz), device=device), offset, right=True)
    own, other, rel = stratified_edges(
        xyz, batch, sample(xyz, offset, 8)[0], 0.16 * 2**number, 0.01 * 2**number
    )
    edges, heads = Edges(own.int(), other.int(), len(xyz), len(xyz)), 3 * 2**number
    features = list(torch.randn(3, len(xyz), heads, 16, device=device))
    return types.SimpleNamespace(
        edges=edges,
        rel=rel,
        features=features,
        tables=list(torch.randn(3, 64, heads, 16, 3, device=device) / 8),
    )


def workload(inputs, ours, plain, **options):
    return Workload(inputs, ours, plain, {"compiled": compiled(plain)}, **options)


def step(number):
    def make(device):
        given = stage(device, 0)
        edges, (q, k, _) = given.edges, given.features
        options = {"index0": edges.query_index, "index1": edges.key_index}
        options |= {"num_queries": len(q)} if number == 2 else {}
        name, first = (
            f"attention_step{number}",
            q if number == 1 else torch.rand(len(edges), 3, device=device),
        )
        ours = functools.partial(getattr(points, name), **options, check=False)
        return workload([first, k], ours, functools.partial(ORIGINALS[name], **options))

    return make


def block(number, tables=True, by_steps=False, dtype=torch.float32):
    def make(device):
        given = stage(device, number)
        edges, rel = given.edges, given.rel

        def fused(function, **options):
            def call(q, k, v, *three):
                named = dict(zip(["query_table", "key_table", "value_table"], three, strict=False))
                return function(q, k, v, edges, table_index=rel, **named, **options)

            return call

        def steps(q, k, v, query_table, key_table, value_table):
            q, offsets, other = q / 4, edges.offsets, edges.key_index
            logits = points.attention_step1_v2(q, k, other, offsets, 0, check=False)
            logits = logits + points.dot_prod_with_idx_v3(
                q, offsets, 0, k, other, query_table, key_table, rel, check=False
            )
            weights = points.edge_softmax(logits, Edges.from_offsets(offsets, other, len(k), check=False))
            return points.attention_step2_with_rel_pos_value_v2(
                weights, v, offsets, 0, other, value_table, rel, check=False
            )

        ours = steps if by_steps else fused(points.edge_attention, check=False)
        inputs = [x.to(dtype) for x in given.features + given.tables * tables]
        return workload(inputs, ours, fused(reference.edge_attention))

    return make


def building(device):
    edges = stage(device, 0).edges

    def build(own, other):
        return Edges(own, other, edges.num_queries, edges.num_keys, check=False).offsets

    return Workload([edges.query_index, edges.key_index], build, lambda *_: edges.offsets, time_plain=False)


def fpsample_peer(offset, count):
    import fpsample

    def run(xyz):
        clouds = xyz.tensor_split(offset[:-1])
        return [
            fpsample.bucket_fps_kdline_sampling(
                cloud.numpy(), count, h=9 if len(cloud) > 9999 else 5, start_idx=0
            )
            for cloud in clouds
        ]

    return run


def sampling(count, clouds=None, size=None):
    def make(device):
        batch = clouds if device == "cuda" else 2
        xyz, offset = (
            (torch.rand(size * batch, 3), size * torch.arange(1, batch + 1)) if size else rooms(device)
        )
        options = {
            "offset": offset.to(device),
            "new_offset": count * torch.arange(1, len(offset) + 1, device=device),
        }
        ours = functools.partial(
            points.farthest_point_sample, **options, num_samples=count * len(offset), check=False
        )
        peers = {"fpsample": lambda: fpsample_peer(offset, count)} if device == "cpu" else {}
        return Workload(
            [xyz.to(device)],
            ours,
            functools.partial(reference.farthest_point_sample, **options),
            peers,
            time_plain=False,
        )

    return make


def scipy_peer():
    from scipy.spatial import cKDTree

    return lambda xyz, query: cKDTree(xyz.numpy()).query(query.numpy(), 16, workers=torch.get_num_threads())


def search(every):
    def make(device):
        xyz, offset = rooms(device)
        index, query_offset = sample(xyz, offset, every) if every > 1 else (slice(None), offset)
        checked = slice(None, None, 250)  # the definition is quadratic, so it gets a part of the queries

        def ours(xyz, query):
            return [x[checked] for x in points.knn(xyz, query, 16, offset, query_offset, check=False)]

        def plain(xyz, query):
            return reference.knn(xyz, query[checked], 16, offset, -(-query_offset // 250))

        return Workload(
            [xyz, xyz[index]], ours, plain, {"SciPy": scipy_peer} if device == "cpu" else {}, time_plain=False
        )

    return make


def tree_search(k, radius=torch.inf):
    """For batches. SciPy has no capped ball by index, so it finds the nearest in the ball."""
    from scipy.spatial import cKDTree

    options = {"distance_upper_bound": radius, "workers": torch.get_num_threads()}
    return lambda xyz, query: [
        cKDTree(a.detach().numpy()).query(b.detach().numpy(), k, **options)
        for a, b in zip(xyz, query, strict=True)
    ]


def on_batches(clouds, centres, k, radius=None, order="distance"):
    def make(device):
        xyz = clouds()
        xyz = xyz.to(device) if device == "cuda" else xyz[:2]
        checked = slice(None, None, 100)

        def ours(xyz, query):
            if radius is None:
                return points.knn(xyz, query, k, check=False)[0][:, checked]
            return points.ball_query(xyz, query, radius, k, order=order, check=False)[0][:, checked]

        def plain(xyz, query):
            pairs = zip(xyz, query[:, checked], strict=True)
            return torch.stack(
                [reference.ball_query(*x, radius or torch.inf, k, order=order)[0] for x in pairs]
            )

        peers = {"SciPy": lambda: tree_search(k, radius or torch.inf)} if device == "cpu" else {}
        if radius is None:
            peers["cdist"] = lambda: lambda xyz, query: torch.cdist(query, xyz).topk(k, largest=False)
        return Workload([xyz, xyz[:, :centres].contiguous()], ours, plain, peers, time_plain=False)

    return make


def stacked_rooms(size, count):
    def make():
        clouds = [room(size, seed) for seed in range(count)]
        return torch.stack([cloud[: min(map(len, clouds))] for cloud in clouds])

    return make


def chamfer(device):
    def ours(a, b):
        return sum(x.mean() for x in points.chamfer_distance(a, b, check=False))[None]

    def means(squared):
        return (squared.amin(1).mean() + squared.amin(2).mean())[None]

    def plain(a, b):
        return means((a[:, :, None] - b[:, None]).square().sum(3))

    def cdist(a, b):  # which rounds enough to choose other neighbours
        return means(torch.cdist(a, b).square())

    clouds = list(torch.randn(2, 32 if device == "cuda" else 2, 2048, 3, device=device))
    return Workload(clouds, ours, plain, {"cdist": lambda: cdist})


def chamfer_alone(device):
    def both_ways(search):
        return lambda a, b: (search(a, b), search(b, a))

    workload = chamfer(device)
    workload.peers |= {"SciPy": lambda: both_ways(tree_search(1))} if device == "cpu" else {}
    return workload


def window_pairs(device):
    xyz, offset = rooms(device)
    sparse, count = sample(xyz, offset, 8)[0], len(stage(device, 0).edges)
    batch = torch.bucketize(torch.arange(len(xyz), device=device), offset, right=True)

    def ours(xyz):
        edges = points.stratified_edges(xyz, offset, sparse, 0.16, 0.01, num_edges=count, check=False)[0]
        return edges.query_index

    def plain(xyz):
        return stratified_edges(xyz, batch, sparse, 0.16, 0.01)[0]

    plain.capturable = False
    return Workload([xyz], ours, plain)


def layer(grouped):
    def make(device):
        xyz, offset = rooms(device)
        module = (
            points.GroupedVectorAttention(48, 6) if grouped else points.PointTransformerLayer(32, 32, 8, 8)
        )
        index = points.knn(xyz, xyz, 16, offset, offset)[0]

        def over(run):
            return (lambda x: run(x, xyz, index)) if grouped else lambda x: run([xyz, x, offset])

        x = torch.randn(len(xyz), 48 if grouped else 32, device=device)
        parameters = list(module.to(device).parameters())
        return Workload(
            [x], over(module), over(usual_layers.of(module)), parameters=parameters, limit=LIMIT_WITH_RELUS
        )

    return make


def neighbors(aggregate):
    def make(device):
        xyz, offset = rooms(device)
        index = points.knn(xyz, xyz, 16, offset, offset)[0]
        shapes = [(len(xyz), 64), (*index.shape, 64), (*index.shape, 8)][: 3 if aggregate else 1]
        ours = functools.partial(points.aggregation if aggregate else points.grouping, idx=index, check=False)
        plain = functools.partial(reference.aggregation, idx=index) if aggregate else lambda rows: rows[index]
        return workload([torch.randn(shape, device=device) for shape in shapes], ours, plain)

    return make


def original(*times, **others):
    return {"original": times, **others}


# fmt: off
ROWS = [
    Row("P1a", "attention_step1, stage 0", step(1), (0.2, 0.75), None, original(0.697, 6.01)),
    Row("P1b", "attention_step2, stage 0", step(2), (0.22, 0.75), None, original(4.49, 10.4)),
    Row("P2a", "edge_attention, stage 0, no tables", block(0, tables=False), (0.35, 1.3)),
    Row("P2b", "edge_attention, stage 0, three tables", block(0), (0.8, 4.0), None, original(8.83, 251)),
    Row("P2c", "the same by the original names and edge_softmax", block(0, by_steps=True), (1.8, 8.0), None,
        original(8.83, 251)),
    Row("P2d", "edge_attention, stage 2, three tables", block(2), (0.3, 1.5), None, original(4.37, 54.8)),
    Row("P2e", "building Edges for stage 0, with its sort", building, (1.0,)),
    Row("P2f", "P2b in bfloat16", block(0, dtype=torch.bfloat16), (0.55, 3.0), on_cpu=False),
    Row("P3a", "sample 17,500 of each of two 70,000", sampling(17500), (10,), None,
        original(248, **{"torch-quickfps": (529,)})),
    Row("P3b", "sample 512 of each of 32 clouds of 2,048", sampling(512, 32, 2048), (0.25,), None,
        original(1.66, **{"torch-fps": (0.5,)})),
    Row("P3c", "sample 1,024 of each of 128 clouds of 8,192", sampling(1024, 128, 8192), (1.0,), None,
        original(1.87)),
    Row("P4a", "knn, k = 16, all 140,000 points, with building", search(1), (0.5,), None, original(14.0)),
    Row("P4b", "the same for the 35,000 samples", search(4), (0.35,), None, original(10.8)),
    Row("P5a", "grouping, 16 neighbours, 64 channels", neighbors(False), (0.25, 0.65), 0.21,
        original(0.694, 1.3)),
    Row("P5b", "aggregation, 8 weight channels", neighbors(True), (0.33, 1.1), 0.24, original(0.443, 1.78)),
    Row("P6a", "ball_query by index, 512 centres in each of 32 clouds of 1,024",
        on_batches(lambda: 2 * torch.rand(32, 1024, 3) - 1, 512, 32, 0.2, "index"), (0.04,), None,
        original(0.185)),
    Row("P6b", "the same, 2,048 centres in each of 8 rooms of 40,000",
        on_batches(stacked_rooms(40000, 8), 2048, 64, 0.2, "index"), (0.6,), None, original(19.7)),
    Row("P6c", "ball_query by distance, every point of two rooms",
        on_batches(stacked_rooms(70000, 2), None, 16, 0.1), (0.5,), None, original(12.4)),
    Row("P7", "knn, k = 20, 32 clouds of 1,024 in 64 dimensions",
        on_batches(lambda: torch.randn(32, 1024, 64), None, 20), (0.5,)),
    Row("P8a", "chamfer_distance, 32 pairs of 2,048, and its means", chamfer, (0.16, 0.25)),
    Row("P8b", "the same with no gradient", chamfer_alone, (0.16,)),
    Row("P9", "stratified_edges for stage 0", window_pairs, (0.8,)),
    Row("M2", "PointTransformerLayer(32, 32, 8, 8) on the rooms", layer(False), (1.2, 3.5), None,
        original(42.1, 63.6)),
    Row("M3", "GroupedVectorAttention(48, 6) on the rooms", layer(True), (2.0, 7.0), None,
        original(30.1, 56.9)),
]
# fmt: on


def on_random_edges(count, neighbors, heads, depth):
    def make(device):
        edges = Edges.from_neighbors(torch.randint(count, (count, neighbors), device=device), count)
        ours, plain = (
            functools.partial(function, edges=edges)
            for function in (points.edge_attention, reference.edge_attention)
        )
        return workload(list(torch.randn(3, count, heads, depth, device=device)), ours, plain)

    return Row("P", f"edge_attention, {count} points, {neighbors} edges each, {heads} heads of {depth}", make)


SWEEP = [
    on_random_edges(*sizes)
    for sizes in [(20000, 16, 8, 8), (20000, 16, 3, 10), (20000, 16, 1, 256), (1000, 500, 4, 32)]
]
