"""One eager training step of whole models, each beside the same model in its usual formulation."""

import copy
import dataclasses
from collections.abc import Callable

import torch

from tests.points import models as point_models
from tests.points.rooms import room

from . import image_models
from .timing import event_ms, peak_megabytes, wall_ms


@dataclasses.dataclass
class Model:
    name: str
    make: Callable
    # Takes the device. The CPU gets less.
    inputs: Callable
    # Each changes a copy of the model.
    others: dict
    autocast: bool = False


def rooms(device):
    clouds = [room(70000 if device == "cuda" else 4000, seed) for seed in range(2)]
    xyz, offset = torch.cat(clouds), torch.tensor([len(cloud) for cloud in clouds]).cumsum(0)
    return [x.to(device) for x in (xyz, torch.randn(len(xyz), point_models.CHANNELS), offset)]


def images(batch, *shape):
    return lambda device: [torch.randn(batch if device == "cuda" else 2, *shape, device=device)]


NO_ATTENTION = "without attention"
WAYS = {
    "unfold": image_models.unfolded,
    "FlexAttention": image_models.flex,
    NO_ATTENTION: image_models.left_out,
}
COMPILED = {"compiled": image_models.compiled_plain}
MODELS = [
    *(
        Model(name, make, rooms, {"usual": point_models.as_usual})
        for name, make in point_models.MODELS.items()
    ),
    Model(
        "DiNAT-Mini",
        image_models.DinatMini,
        images(64, 3, 224, 224),
        {name: image_models.attending(attend) for name, attend in WAYS.items()},
        autocast=True,
    ),
    Model("LR-Net-26", image_models.lr_net_26, images(32, 3, 224, 224), COMPILED),
    Model("PSANet's head", image_models.psa_head, images(16, 2048, 59, 59), COMPILED),
]


def run_step(network, inputs, device, autocast):
    """Gives the first output, and the time and memory of a step of SGD."""
    optimizer = torch.optim.SGD(network.parameters(), 1e-3, 0.9)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            logits = network(*inputs)
            loss = torch.nn.functional.cross_entropy(
                logits, torch.zeros_like(logits[:, 0], dtype=torch.int64)
            )
        loss.backward()
        optimizer.step()
        return logits.detach().float()

    first = step()
    if device == "cpu":
        return first, {"ms": wall_ms(step)}
    return first, {"ms": event_ms(step), "megabytes": peak_megabytes(step)}


def run_model(model, device, peer_names):
    torch.manual_seed(0)
    network, inputs, autocast = (
        model.make().to(device),
        model.inputs(device),
        model.autocast and device == "cuda",
    )
    expected, ours = run_step(copy.deepcopy(network), inputs, device, autocast)
    results = {"nearops": ours}
    for name, change in model.others.items():
        trains_here = device == "cuda" or name != "FlexAttention"
        if trains_here and (peer_names is None or name in peer_names):
            found, results[name] = run_step(change(copy.deepcopy(network)), inputs, device, autocast)
            error = ((found - expected).norm() / expected.norm()).item()
            assert name == NO_ATTENTION or error < 3e-2, f"{model.name}: {name} differs by {error:.2g}"
    return results


def describe_model(name, results):
    def figures(result):
        return f"{result['ms']:.4g} ms" + (f", {result['megabytes']:.0f} MB" if "megabytes" in result else "")

    return f"{name}: " + "; ".join(f"{way} {figures(result)}" for way, result in results.items())
