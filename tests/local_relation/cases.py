import torch

import nearops.local_relation as package
from nearops.local_relation import reference
from tests.contract.case import Bad, Case

NARROW = dict.fromkeys([torch.float32, torch.float16, torch.bfloat16], "narrow")
WIDE = dict.fromkeys(NARROW, "wide")
ATTENTION = {torch.float32: "tiled", torch.float16: "tensor_core", torch.bfloat16: "tensor_core"}


def relation(
    name, image, size, depths, paths, groups=3, batch=2, saliency=0, queries=None, flags=None, **options
):
    """`depths` are a group's key and value channels."""
    stride = options.get("stride", 1)
    queries = queries or [-(-side // stride) for side in image]
    inputs = {
        "query": (batch, groups * depths[0], *queries),
        "key": (batch, groups * depths[0] + saliency, *image),
        "value": (batch, groups * depths[1], *image),
        "pos_weight": (groups, *size),
    }
    options = {"kernel_size": size, "groups": groups, "scale": 0.6 / depths[0] ** 0.5, **options}
    functions = package.local_relation, reference.local_relation
    return Case(
        name,
        *functions,
        inputs,
        options,
        ("query", "key", "value"),
        paths=paths,
        logit_terms=("pos_weight",),
        summed=("value",),
        **(flags or {}),
    )


THOROUGH, LARGE = {"thorough": True}, {"large": True}

CASES = [
    relation(
        "tiny", (4, 5), (3, 2), (1, 2), NARROW, groups=2, sim_method=5, no_define_value=-1.0, flags=THOROUGH
    ),
    relation("tiny-wide", (4, 3), (3, 3), (2, 3), ATTENTION, groups=2, flags=THOROUGH),
    relation(
        "tiny-salient", (5, 4), (2, 3), (2, 1), NARROW, saliency=2, stride=2, sim_method=4, flags=THOROUGH
    ),
    *(
        relation(f"{name}-{depth}", (9, 11), (3, 5), (depth, 5), paths, saliency=2, sim_method=name)
        for name in ["none", "dot", "key", "l1", "relative_l1", "relative_l2", "l2"]
        for depth, paths in [(1, NARROW), (3, NARROW), (5, WIDE)]
    ),
    relation("paper", (21, 37), (7, 7), (1, 8), NARROW, sim_method=5, flags=LARGE),
    relation(
        "strided", (19, 70), (7, 7), (1, 16), NARROW, batch=1, stride=2, sim_method=5, no_define_value=0.5
    ),
    relation("four-keys", (21, 37), (7, 7), (4, 8), NARROW, stride=2, sim_method=5, no_define_value=0.5),
    relation("values-32", (21, 37), (7, 7), (1, 32), NARROW, groups=2, sim_method=5, flags=LARGE),
    relation("values-19", (13, 35), (4, 5), (1, 19), NARROW, saliency=3, stride=2, sim_method=3),
    relation("stride-3-dilation-2", (20, 23), (5, 4), (1, 8), NARROW, stride=3, dilation=2),
    relation("stride-2-dilation-2", (13, 18), (3, 3), (1, 4), NARROW, stride=2, dilation=2),
    relation("far-taps", (9, 11), (3, 5), (1, 4), NARROW, dilation=(7, 4), no_define_value=0.0),
    relation(
        "far-queries",
        (9, 30),
        (4, 5),
        (1, 4),
        NARROW,
        stride=6,
        dilation=5,
        queries=(3, 9),
        no_define_value=0.0,
    ),
    relation("unseen-keys", (17, 35), (2, 2), (1, 8), NARROW, stride=4, queries=(3, 7)),
    relation("queries-past-the-keys", (4, 5), (3, 3), (1, 8), NARROW, queries=(7, 9)),
    relation("larger-than-image", (3, 2), (9, 7), (1, 8), NARROW, no_define_value=-2.0),
    relation("wide", (19, 24), (7, 7), (32, 32), ATTENTION, no_define_value=1.0, flags=LARGE),
    relation("wide-dilated", (13, 17), (4, 5), (12, 20), ATTENTION, dilation=2),
    relation("wide-salient", (5, 4), (2, 3), (5, 1), WIDE, saliency=2, stride=2, sim_method=4),
    relation("wide-strided", (9, 10), (3, 3), (20, 18), WIDE, groups=1, stride=2),
    relation("wide-l1", (21, 37), (7, 7), (13, 9), WIDE, sim_method=2, no_define_value=0.5, flags=LARGE),
    relation("many-values", (19, 35), (5, 7), (1, 33), WIDE, stride=3, dilation=2, sim_method=5),
    relation("wide-large-window", (12, 14), (13, 13), (4, 9), WIDE, groups=1, sim_method=5),
]

BAD = [
    Bad("tiny", {"groups": 4}, ValueError, "query's channels.*groups, 4, got 2"),
    Bad("tiny", {"value": torch.ones(2, 3, 4, 5)}, ValueError, "value's channels.*groups, 2, got 3"),
    Bad("tiny", {"value": torch.ones(2, 4, 4, 6)}, ValueError, "value must have shape.*key's"),
    Bad("tiny", {"key": torch.ones(2, 1, 4, 5)}, ValueError, "key must have"),
    Bad("tiny", {"pos_weight": torch.ones(2, 6)}, ValueError, "pos_weight must have shape"),
    Bad("tiny", {"pos_weight": torch.ones(3, 3, 2)}, ValueError, r"pos_weight.*\(2, 3, 2\)"),
    Bad("tiny", {"sim_method": 6}, ValueError, "sim_method.*got 6"),
    Bad("tiny", {"sim_method": "cosine"}, ValueError, "sim_method.*cosine"),
    Bad("tiny", {"norm_method": 1}, ValueError, "norm_method must be 0"),
    Bad("tiny", {"stride": 0}, ValueError, "stride must be at least 1"),
]
