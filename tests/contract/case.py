"""What a family hands to the contract suite. An operator gets every test by having cases."""

import dataclasses
import importlib
import zlib
from collections.abc import Callable

import torch

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def as_tuple(result):
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


@dataclasses.dataclass
class Case:
    name: str
    function: Callable
    reference: Callable
    # By keyword: a shape, for normal random numbers; or a tensor, which stays as it is if it holds integers.
    inputs: dict
    options: dict = dataclasses.field(default_factory=dict)
    # The inputs whose first axis is a batch that the outputs share.
    batched: tuple = ()
    # The floating-point inputs that have no gradient.
    constant: tuple = ()
    # The coordinates that neighbours are chosen by. They must be finite.
    geometry: tuple = ()
    # The inputs that are a module's parameters, not arguments that it checks.
    parameters: tuple = ()
    # The CUDA path that must run, by dtype; "general" for the dtypes that are left out.
    paths: dict = dataclasses.field(default_factory=dict)
    # Whether Hopper has a path of its own for it in half precision.
    on_hopper: bool = False
    # Whether it also takes the slow tests: derivatives, transforms and compilation. Keep these tiny.
    thorough: bool = False
    # Whether it stands for a tuned path: it runs in a CUDA graph and, if batched, past 2^31 elements.
    large: bool = False
    # A constant in the output that does not count towards the tolerance.
    fill: float | None = None
    # Options to add where the call must not wait for the device.
    unchecked: dict = dataclasses.field(default_factory=dict)
    # The inputs that are added to a softmax's logits, and those in which its first output is then linear.
    logit_terms: tuple = ()
    summed: tuple = ()
    # Under autocast: "product" runs in the active dtype, "keep" in its inputs', and "float32" in that.
    # "state" is a product whose outputs stay float32 on `keeps_state`, if its state is.
    autocast: str = "product"
    keeps_state: tuple = ()
    # Whether the first output may be edited in place before the backward pass. A softmax's may not.
    editable: bool = True
    family: str = ""

    def __str__(self):
        return f"{self.family}-{self.name}"

    @property
    def package(self):
        return importlib.import_module(f"nearops.{self.family}")

    def make(self, device, dtype=torch.float32, seed=0):
        generator = torch.Generator().manual_seed(zlib.crc32(self.name.encode()) + seed)
        inputs = {}
        for name, given in self.inputs.items():
            x = given if isinstance(given, torch.Tensor) else torch.randn(given, generator=generator)
            inputs[name] = x.to(device, dtype if x.is_floating_point() else x.dtype, copy=True)
        return inputs

    def differentiable(self, inputs):
        return [name for name, x in inputs.items() if x.is_floating_point() and name not in self.constant]

    def call(self, inputs, function=None, **options):
        return as_tuple((function or self.function)(**inputs, **{**self.options, **options}))

    def positional(self, inputs, function=None, **options):
        """Gives the case as a function of its differentiable inputs alone, and those inputs."""
        names = self.differentiable(inputs)

        def call(*values):
            return self.call({**inputs, **dict(zip(names, values, strict=True))}, function, **options)

        return call, tuple(inputs[name] for name in names)

    def run(self, inputs, function=None, *, wanted=None, grad_form=None, **options):
        """Gives the outputs and the inputs' gradients, by name, for fixed random output gradients."""
        wanted = self.differentiable(inputs) if wanted is None else wanted
        inputs = {name: x.detach().requires_grad_(name in wanted) for name, x in inputs.items()}
        outputs = self.call(inputs, function, **options)
        results = {f"out{i}": out.detach() for i, out in enumerate(outputs)}
        live = [out for out in outputs if out.requires_grad]
        grads = [(grad_form or (lambda x: x))(output_grad(out, i)) for i, out in enumerate(live)]
        found = (
            torch.autograd.grad(live, [inputs[name] for name in wanted], grads, allow_unused=True)
            if live
            else ()
        )
        for name, grad in zip(wanted, found or [None] * len(wanted), strict=True):
            results[f"grad_{name}"] = torch.zeros_like(inputs[name]) if grad is None else grad
        return results

    def expected(self, inputs, **keywords):
        """Runs the reference in float64."""
        wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
        return self.run(wide, self.reference, **keywords)


def output_grad(out, seed):
    """Random-looking multiples of 1/64, which every dtype holds, made on the device without a sync."""
    i = torch.arange(out.numel(), device=out.device) + 7919 * (seed + 1)
    return ((i * i % 1000003 * 2654435761 // 4096 % 255 - 127) / 64).to(out.dtype).view(out.shape)


@dataclasses.dataclass
class Bad:
    """A change to the named case's arguments, and the error that it must raise."""

    case: str
    change: dict
    error: type
    match: str

    def __str__(self):
        return f"{self.case}-{self.match}"
