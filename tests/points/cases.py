import torch

import nearops.points as package
from nearops.points import Edges, reference
from nearops.points.reference import sum_by, table_rows
from tests.contract.case import DTYPES, Bad, Case

UNCHECKED = {"check": False}
RANDOM = torch.Generator().manual_seed(0)


def randint(high, *shape):
    return torch.randint(high, shape, generator=RANDOM)


def paths(tables=False, general_only=False):
    return dict.fromkeys(
        DTYPES, " ".join(["packed"] * (not general_only) + ["on_chip"] * tables) or "general"
    )


def on_edges(function, queries, keys, fused=False):
    def call(query_index, key_index, check=True, **given):
        edges = Edges(query_index, key_index, queries, keys, check=check)
        return function(edges=edges, **given, **({"check": check} if fused else {}))

    return call


def owners(offsets):
    return torch.repeat_interleave(offsets.diff().long())


def table_dot(q, index, table, rel_idx):
    return (q[index] * table_rows(table, rel_idx)).sum(-1)


def step2(attn, v, index0, index1, table=None, rel_idx=None, num_queries=None):
    values = v[index1] + (0 if table is None else table_rows(table, rel_idx))
    return sum_by(index0, attn[..., None] * values, num_queries)


ORIGINALS = {
    "attention_step1": lambda q, k, index0, index1: (q[index0] * k[index1]).sum(-1),
    "attention_step1_v2": lambda q, k, index1, index0_offsets: (q[owners(index0_offsets)] * k[index1]).sum(
        -1
    ),
    "attention_step2": step2,
    "dot_prod_with_idx": table_dot,
    "dot_prod_with_idx_v2": lambda q, index_q, k, index_k, table_q, table_k, rel_idx: (
        table_dot(q, index_q, table_q, rel_idx) + table_dot(k, index_k, table_k, rel_idx)
    ),
    "dot_prod_with_idx_v3": lambda index_q_offsets, n_max, **given: ORIGINALS["dot_prod_with_idx_v2"](
        index_q=owners(index_q_offsets), **given
    ),
    "attention_step2_with_rel_pos_value": step2,
    "attention_step2_with_rel_pos_value_v2": lambda index0_offsets, n_max, **given: step2(
        index0=owners(index0_offsets), num_queries=len(index0_offsets) - 1, **given
    ),
}


def over_edges(name, queries, keys, heads, depth, own, length=5, thorough=(), originals=True):
    """Every operator over edges, on one graph. Those named in `thorough` take the slow tests."""
    count = len(own)
    q, k, scalars, table = (
        (queries, heads, depth),
        (keys, heads, depth),
        (count, heads),
        (length, heads, depth, 3),
    )
    other, rel = randint(keys, count), randint(length, count, 3)
    offsets = torch.searchsorted(own.sort()[0], torch.arange(queries + 1))
    pairs, by_index = {"query_index": own, "key_index": other}, {"index0": own, "index1": other}
    tables = {
        key: torch.randn(table, generator=RANDOM) / 4 for key in ("query_table", "key_table", "value_table")
    }
    both = {"q": q, "k": k, "index_k": other, "table_q": table, "table_k": table, "rel_idx": rel}
    weighted, value_table = {"attn": scalars, "v": k}, {"table": table, "rel_idx": rel}
    attention, sized = {"query": q, "key": k, "value": k, **pairs}, {"num_queries": queries}
    for function, inputs, options in [
        ("edge_attention-tables", {**attention, "bias": scalars, "table_index": rel, **tables}, {}),
        ("edge_attention", attention, {"scale": 0.3}),
        ("edge_attention-key_table", {**attention, "table_index": rel, "key_table": tables["key_table"]}, {}),
        ("edge_dot", {"query": q, "key": k, **pairs}, {}),
        ("edge_softmax", {"scores": scalars, **pairs}, {}),
        ("edge_sum", {"weights": scalars, "value": k, **pairs}, {}),
        ("attention_step1", {"q": q, "k": k, **by_index}, {}),
        ("attention_step1_v2", {"q": q, "k": k, "index1": other, "index0_offsets": offsets}, {}),
        ("attention_step2", {**weighted, **by_index}, sized),
        ("dot_prod_with_idx", {"q": q, "index": own, **value_table}, {}),
        ("dot_prod_with_idx_v2", {**both, "index_q": own}, {}),
        ("dot_prod_with_idx_v3", {**both, "index_q_offsets": offsets}, {"n_max": 0}),
        ("attention_step2_with_rel_pos_value", {**weighted, **by_index, **value_table}, sized),
        (
            "attention_step2_with_rel_pos_value_v2",
            {**weighted, "index0_offsets": offsets, "index1": other, **value_table},
            {"n_max": 0},
        ),
    ]:
        base = function.partition("-")[0]
        if base not in ORIGINALS:
            ours = on_edges(getattr(package, base), queries, keys, fused=base == "edge_attention")
            functions = ours, on_edges(getattr(reference, base), queries, keys)
        elif originals:
            functions = getattr(package, base), ORIGINALS[base]
        else:
            continue
        on_chip = length < 100 and any("table" in key for key in inputs)
        ran = paths(on_chip, base == "edge_softmax")
        slow = thorough is True or function in thorough
        flags = {"autocast": "float32" if base in ORIGINALS else "product"}
        if base == "edge_softmax":
            flags = {"autocast": "keep", "logit_terms": ("scores",), "editable": False}
        if "bias" in inputs:
            flags |= {"logit_terms": ("bias",), "summed": ("value", "value_table")}
        yield Case(
            f"{function}-{name}",
            *functions,
            inputs,
            options,
            paths=ran,
            thorough=slow,
            unchecked=UNCHECKED,
            **flags,
        )


def gathered(input, idx):
    return input[idx].masked_fill((idx < 0)[..., None], 0)


def over_neighbors(name, points, count, neighbors, channels, weight_channels, **flags):
    rows, idx, slots = (points, channels), randint(points + 1, count, neighbors) - 1, (count, neighbors)
    for function, inputs, plain in [
        ("grouping", {"input": rows}, gathered),
        (
            "subtraction",
            {"input1": (count, channels), "input2": rows},
            lambda input1, input2, idx: input1[:, None] - gathered(input2, idx),
        ),
        (
            "aggregation",
            {"input": rows, "position": (*slots, channels), "weight": (*slots, weight_channels)},
            reference.aggregation,
        ),
    ]:
        inputs |= {"idx": idx}
        yield Case(
            f"{function}-{name}",
            getattr(package, function),
            plain,
            inputs,
            unchecked=UNCHECKED,
            autocast="float32" if function == "aggregation" else "keep",
            **flags,
        )


def by_columns(name, batch, channels, points, count, neighbors, **flags):
    inputs = {"input": (batch, channels, points), "idx": randint(points + 1, batch, count, neighbors) - 1}
    flags |= {"unchecked": UNCHECKED, "autocast": "keep"}
    for kind, given in (("", inputs), ("weighted-", {**inputs, "weight": (batch, count, neighbors)})):
        functions = package.gather_columns, reference.gather_columns
        yield Case(f"gather_columns-{kind}{name}", *functions, given, batched=tuple(given), **flags)


def weighted_sum(input, idx, weight):
    return (gathered(input, idx) * weight.masked_fill(idx < 0, 0)[..., None]).sum(1)


def pooling(name, points, channels, cells, **flags):
    """No two features tie, where a maximum has no derivative. The last cell is empty."""
    distinct = torch.rand(points, channels, generator=RANDOM).argsort(0) / 16 - 1
    inputs = {"features": distinct, "cell": randint(cells, points) - 1}
    for reduce in ("max", "mean", "sum"):
        yield Case(
            f"pool-{reduce}-{name}",
            package.pool,
            reference.pool,
            inputs,
            {"num_cells": cells, "reduce": reduce},
            unchecked=UNCHECKED,
            autocast="keep",
            **flags,
        )


def grid_points(count, dims=3):
    """Coordinates whose distances every dtype computes exactly, with many ties."""
    return randint(64, count, dims) / 8


def interpolate(xyz, new_xyz, feat, offset, new_offset, k, smooth=False):
    index, distance = reference.knn(xyz, new_xyz, k, offset, new_offset)
    if smooth:
        distance = ((xyz[index] - new_xyz[:, None]).to(distance.dtype).square().sum(-1) + 1e-8).sqrt()
    weight = 1 / (distance + 1e-8)
    return (feat[index] * (weight / weight.sum(1, keepdim=True))[..., None].to(feat.dtype)).sum(1)


def query_and_group(nsample, xyz, new_xyz, feat, idx, offset, new_offset):
    index = reference.knn(xyz, new_xyz, nsample, offset, new_offset)[0]
    return torch.cat([xyz[index] - new_xyz[:, None], feat[index]], -1)


def between_clouds():
    clouds = {
        "xyz": (13, 3),
        "new_xyz": (7, 3),
        "feat": (13, 4),
        "offset": torch.tensor([5, 13]),
        "new_offset": torch.tensor([4, 7]),
    }
    flags = {"thorough": True, "unchecked": UNCHECKED, "geometry": ("xyz", "new_xyz"), "autocast": "float32"}
    yield Case(
        "interpolation",
        package.interpolation,
        interpolate,
        clouds,
        {"k": 3},
        constant=("xyz", "new_xyz"),
        paths=paths(),
        **flags,
    )
    yield Case(
        "interpolation_v2",
        package.interpolation_v2,
        lambda **given: interpolate(**given, smooth=True),
        clouds,
        {"k": 3},
        paths=paths(),
        **flags,
    )
    yield Case(
        "queryandgroup", package.queryandgroup, query_and_group, clouds, {"nsample": 3, "idx": None}, **flags
    )


def sampling(name, sizes, samples, path, dims=3, start=None, **flags):
    inputs = {
        "xyz": grid_points(sum(sizes), dims),
        "offset": torch.tensor(sizes).cumsum(0),
        "new_offset": torch.tensor(samples).cumsum(0),
    }
    inputs |= {} if start is None else {"start": torch.tensor(start)}
    flags |= {"paths": dict.fromkeys(DTYPES, path), "unchecked": {**UNCHECKED, "num_samples": sum(samples)}}
    return Case(
        f"sample-{name}",
        package.farthest_point_sample,
        reference.farthest_point_sample,
        inputs,
        constant=("xyz",),
        **flags,
    )


def search(name, sizes, queries, k, path, dims=3, ball=None, **flags):
    inputs = {"xyz": grid_points(sum(sizes), dims), "query_xyz": grid_points(sum(queries), dims)}
    inputs |= {"offset": torch.tensor(sizes).cumsum(0), "query_offset": torch.tensor(queries).cumsum(0)}
    flags |= {"paths": dict.fromkeys(DTYPES, path), "unchecked": UNCHECKED, "constant": ("xyz", "query_xyz")}
    if path in ("scan", "tiled"):
        flags["paths"][torch.float64] = "general"
    if ball:
        options = {"k": k, "radius": ball[0], "order": ball[1]}
        return Case(f"ball_query-{name}", package.ball_query, reference.ball_query, inputs, options, **flags)
    return Case(f"knn-{name}", package.knn, reference.knn, inputs, {"k": k}, **flags)


CASES = [
    *over_edges("tiny", 6, 5, 2, 3, torch.tensor([4, 0, 4, 2, 0, 5, 4, 2, 4]), thorough=True),
    *over_edges("sorted", 90, 70, 3, 16, randint(90, 1500).sort()[0], length=24),
    *over_edges(
        "hub",
        40,
        300,
        2,
        24,
        torch.cat([randint(30, 200), torch.full((2100,), 17)])[torch.randperm(2300, generator=RANDOM)],
        originals=False,
    ),
    *over_edges("deep", 7, 9, 1, 136, randint(7, 150), length=1000, originals=False),
    *over_edges("odd", 41, 23, 3, 10, torch.arange(700) * 17 % 41, originals=False),
    *over_neighbors("tiny", 5, 4, 3, 6, 4, thorough=True),
    *over_neighbors("packed", 50, 37, 9, 32, 8),
    *between_clouds(),
    sampling("tiny", [9, 0, 4, 0], [4, 0, 6, 0], "registers", thorough=True),
    sampling("mixed", [5000, 700, 0, 3000], [90, 30, 0, 20], "registers rounds", large=True),
    search("tiny", [9, 0, 2, 0], [3, 2, 2, 1], 4, "general", thorough=True),
    search("tree", [1500, 0, 20, 2500], [20, 1, 3, 20], 32, "tree", large=True),
    search("nearest", [1100, 0, 2, 37, 0], [130, 5, 3, 0, 1], 1, "general"),
    search("scanned", [1100, 0, 2, 37], [130, 5, 3, 8100], 1, "scan"),
    search("many", [2600, 60], [9, 2], 70, "tree"),
    search("long-lists", [2600, 0, 290], [9, 1, 2], 300, "tree", large=True),
    sampling("from-start", [9, 0, 4], [4, 0, 6], "registers", dims=2, start=[5, 0, 11], thorough=True),
    sampling("wide", [300, 40], [30, 9], "general", dims=7),
    search("wide", [300, 0, 9], [70, 1, 3], 20, "tiled", dims=19),
    search("wide-many", [300, 0, 9], [7, 1, 3], 40, "general", dims=5),
    search("wide", [300, 0, 9, 130], [70, 1, 3, 0], 5, "tiled", dims=4, ball=(2.5, "distance")),
    search("scanned", [1100, 0, 2, 37], [130, 5, 3, 8100], 6, "scan", ball=(2.0, "index")),
    search("tiny", [9, 0, 2, 0], [3, 2, 2, 1], 4, "general", ball=(4.5, "distance"), thorough=True),
    search("tiny-by-index", [9, 2], [3, 2], 3, "general", dims=2, ball=(4.5, "index"), thorough=True),
    search("tree", [1500, 0, 20, 2500], [20, 1, 3, 20], 16, "tree", ball=(1.0, "distance"), large=True),
    search("tree-by-index", [4600, 60], [9, 2], 40, "tree", ball=(1.5, "index")),
    Case(
        "chamfer_distance",
        package.chamfer_distance,
        reference.chamfer_distance,
        {"a": (9, 3), "b": (7, 3), "a_offset": torch.tensor([4, 9]), "b_offset": torch.tensor([5, 7])},
        geometry=("a", "b"),
        thorough=True,
        unchecked=UNCHECKED,
        autocast="float32",
    ),
    Case(
        "weighted_sum",
        package.weighted_sum,
        weighted_sum,
        {"input": (5, 4), "idx": randint(6, 4, 3) - 1, "weight": (4, 3)},
        paths=paths(),
        thorough=True,
        unchecked=UNCHECKED,
        autocast="keep",
    ),
    *by_columns("tiny", 2, 3, 5, 4, 3, thorough=True),
    *by_columns("large", 3, 37, 50, 300, 3, large=True),
    *pooling("tiny", 9, 3, 5, thorough=True),
]

ENDS = "offset must hold each cloud's end"
BAD = [
    Bad(
        "edge_attention-tables-tiny",
        {"table_index": torch.full((9, 3), -1)},
        IndexError,
        r"table_index must be in \[0, 5\), got -1",
    ),
    Bad("edge_attention-tables-tiny", {"table_index": None}, ValueError, "table_index must be given"),
    Bad(
        "edge_attention-tables-tiny",
        {"key_table": torch.ones(4, 2, 3, 3)},
        ValueError,
        "key_table must have shape",
    ),
    Bad("edge_attention-tables-tiny", {"bias": torch.ones(8, 2)}, ValueError, "bias must have shape"),
    Bad("edge_dot-tiny", {"key_index": torch.full((9,), 5)}, IndexError, r"key_index must be in \[0, 5\)"),
    Bad("edge_dot-tiny", {"key_index": torch.zeros(8).long()}, ValueError, "key_index must have M = 9"),
    Bad("edge_dot-tiny", {"key": torch.ones(6, 2, 3)}, ValueError, "key must have shape"),
    Bad("attention_step1-tiny", {"index0": torch.full((9,), 2**32)}, IndexError, "index0 must be in"),
    Bad(
        "attention_step1_v2-tiny",
        {"index0_offsets": torch.arange(7)},
        ValueError,
        "index0_offsets must rise.*9",
    ),
    Bad(
        "attention_step1_v2-tiny", {"index0_offsets": torch.arange(6)}, ValueError, "index0_offsets must have"
    ),
    Bad("attention_step2-tiny", {"num_queries": 3}, IndexError, r"index0 must be in \[0, 3\)"),
    Bad("dot_prod_with_idx_v3-tiny", {"rel_idx": torch.full((9, 3), -2)}, IndexError, "rel_idx must be in"),
    Bad("grouping-tiny", {"idx": torch.full((4, 3), 5)}, IndexError, "idx must be in"),
    Bad("grouping-tiny", {"idx": torch.full((4, 3), -2)}, IndexError, r"idx must be in \[-1, 5\)"),
    Bad("aggregation-tiny", {"weight": torch.ones(4, 2, 3)}, ValueError, "weight must have shape"),
    Bad("sample-tiny", {"offset": torch.tensor([9, 0, 4, 0])}, ValueError, ENDS + ".*not its count"),
    Bad("sample-tiny", {"offset": torch.tensor([9, 9, 12, 12])}, ValueError, ENDS + ".*up to 13"),
    Bad(
        "sample-tiny", {"new_offset": torch.tensor([1, 2, 3, 3])}, ValueError, "new_offset asks.*empty cloud"
    ),
    Bad("sample-tiny", {"xyz": torch.full((13, 3), torch.nan)}, ValueError, "xyz must be finite"),
    Bad("sample-tiny", {"xyz": torch.ones(13)}, ValueError, "xyz must have shape"),
    Bad("sample-tiny", {"xyz": torch.ones(1, 13, 3)}, ValueError, "offset must be None"),
    Bad("sample-tiny", {"new_offset": None}, ValueError, "both be given"),
    Bad("sample-tiny", {"offset": None, "new_offset": None}, ValueError, "num_samples must be given"),
    Bad("sample-from-start", {"start": torch.tensor([5, 0, 2])}, IndexError, "start must name.*got 2"),
    Bad("sample-from-start", {"start": torch.tensor([5, 11])}, ValueError, "start must have an entry"),
    Bad("knn-tiny", {"query_xyz": torch.ones(8, 2)}, ValueError, "query_xyz must have shape"),
    Bad("ball_query-tiny", {"radius": 0}, ValueError, "radius must be positive and finite, got 0"),
    Bad("ball_query-tiny", {"radius": torch.inf}, ValueError, "radius must be positive and finite, got inf"),
    Bad("ball_query-tiny", {"radius": torch.nan}, ValueError, "radius must be positive and finite, got nan"),
    Bad("ball_query-tiny", {"order": "random"}, ValueError, "order must be"),
    Bad("chamfer_distance", {"b_offset": torch.tensor([7])}, ValueError, "b_offset must have an entry"),
    Bad("gather_columns-tiny", {"idx": torch.full((2, 4), 5)}, IndexError, r"idx must be in \[-1, 5\)"),
    Bad("gather_columns-tiny", {"idx": torch.full((3, 4), 0)}, ValueError, "idx must have shape"),
    Bad("gather_columns-weighted-tiny", {"weight": torch.ones(2, 4)}, ValueError, "weight must have shape"),
    Bad("pool-max-tiny", {"num_cells": 1}, IndexError, r"cell must be in \[-1, 1\)"),
    Bad("pool-max-tiny", {"reduce": "min"}, ValueError, "reduce must be"),
    Bad("knn-tiny", {"query_xyz": torch.full((8, 3), torch.inf)}, ValueError, "query_xyz must be finite"),
    Bad("knn-tiny", {"query_offset": torch.tensor([3, 2, 2, 1])}, ValueError, "query_" + ENDS),
    Bad(
        "knn-tiny", {"offset": torch.tensor([0] * 9 + [2] * 2)}, ValueError, ENDS + ".*not each point's cloud"
    ),
    Bad("sample-tiny", {"offset": torch.tensor([0, 9, 9, 11])}, ValueError, ENDS + ".*not its start"),
    Bad("knn-tiny", {"query_offset": None}, ValueError, "both be given"),
    Bad("knn-tiny", {"k": 0}, ValueError, "k must be at least 1"),
]
