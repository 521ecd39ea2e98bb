import torch

import nearops.psa as package
from nearops.psa import reference
from tests.contract.case import DTYPES, Bad, Case

SHEARED = dict.fromkeys(DTYPES, "sheared")


def psa(function, name, psa_type, image, mask=None, batch=2, options=None, paths=SHEARED, **flags):
    area = mask[0] * mask[1] if mask else (2 * image[0] - 1) * (2 * image[1] - 1)
    inputs = {"features": (batch, 3, *image)} if function == "psa_attention" else {}
    inputs["input"] = (batch, area, *image)
    options = {
        "psa_type": psa_type,
        **dict(zip(["mask_H_", "mask_W_"], mask or (), strict=False)),
        **(options or {}),
    }
    flags["autocast"] = "product" if function == "psa_attention" else "keep"
    flags |= {"logit_terms": ("input",), "editable": False} if function == "psa_softmax" else {}
    functions = getattr(package, function), getattr(reference, function)
    return Case(
        f"{function}-{name}-{psa_type}", *functions, inputs, options, tuple(inputs), paths=paths, **flags
    )


def both(name, image, mask=None, **keywords):
    return [
        psa(f, name, kind, image, mask, **keywords)
        for f in ("psa_softmax", "psa_mask")
        for kind in (0, "distribute")
    ]


CASES = [
    psa("psa_attention", "tiny", 1, (3, 2), options={"normalization_factor": 2.0}, thorough=True),
    psa("psa_attention", "no-softmax", "collect", (5, 9), (4, 7), options={"softmax": False}),
    *both("tiny", (2, 3), (3, 4), thorough=True),
    *both("full", (9, 13), large=True),
    *both("small-mask", (19, 10), (5, 7), batch=1),
    *both("large-even-mask", (4, 35), (10, 72), batch=1),
    *both("several-lines-to-a-warp", (131, 2), (9, 4), batch=1),
    *both("one-pixel-wide", (7, 1), (3, 3)),
]

BAD = [
    Bad("psa_mask-tiny-0", {"mask_W_": 5}, ValueError, "input must have.*3x5 mask, 15, got 12"),
    Bad("psa_mask-tiny-0", {"mask_H_": None, "mask_W_": None}, ValueError, "input must have.*3x5"),
    Bad("psa_mask-tiny-0", {"mask_W_": None}, ValueError, "mask_H_ and mask_W_ must both"),
    Bad(
        "psa_mask-tiny-0",
        {"input": torch.ones(2, 0, 0, 0), "mask_H_": None, "mask_W_": None},
        ValueError,
        "map is empty, 0x0",
    ),
    Bad("psa_softmax-tiny-0", {"psa_type": 2}, ValueError, "psa_type.*got 2"),
    Bad("psa_softmax-tiny-0", {"psa_type": "gather"}, ValueError, "psa_type.*gather"),
    Bad("psa_attention-tiny-1", {"features": torch.ones(2, 3, 2, 3)}, ValueError, "features must have shape"),
    Bad("psa_attention-tiny-1", {"normalization_factor": 0}, ValueError, "normalization_factor"),
]


def plain_block(block, x):
    """The definition of the layer `PSA`, on its parameters."""

    def resized(x, size):
        return torch.nn.functional.interpolate(x, size, mode="bilinear", align_corners=True)

    def attend(reduce, attention, kind):
        small = resized(reduce(x), [(side - 1) // block.shrink_factor + 1 for side in x.shape[2:]])
        logits = attention(small)
        logits = (
            logits if block.compact else reference.psa_mask(logits, kind, block.mask_h, block.mask_w)
        ).flatten(2)
        weights = (logits.mT if block.compact and kind else logits).softmax(1)
        return (small.flatten(2) @ weights / block.normalization_factor).view_as(small)

    parts = [attend(block.reduce, block.attention, block.psa_type % 2)]
    parts += [attend(block.reduce_p, block.attention_p, 1)] if block.psa_type == 2 else []
    return torch.cat([x, resized(block.proj(torch.cat(parts, 1)), x.shape[2:])], 1)
