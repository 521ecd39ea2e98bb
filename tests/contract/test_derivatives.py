"""Derivatives of every order and mode, and the function transforms."""

import pytest
import torch
from torch import func
from torch.utils.checkpoint import checkpoint

from .case import output_grad
from .compare import assert_all_close
from .families import for_cases, smooth_cases


def floats(call):
    return lambda *args: tuple(out for out in call(*args) if out.is_floating_point())


def loss_of(call):
    return lambda *args: sum(
        (out.sin() * output_grad(out, i)).sum() for i, out in enumerate(floats(call)(*args))
    )


def leaves(args):
    return tuple(x.requires_grad_() for x in args)


@smooth_cases
def test_gradcheck(case, device):
    call, args = case.positional(case.make(device, torch.float64))
    assert torch.autograd.gradcheck(
        floats(call), leaves(args), fast_mode=True, check_forward_ad=True, nondet_tol=1e-12
    )


@smooth_cases
def test_gradgradcheck(case, device):
    call, args = case.positional(case.make(device, torch.float64))
    assert torch.autograd.gradgradcheck(
        floats(call), leaves(args), fast_mode=True, check_fwd_over_rev=True, nondet_tol=1e-12
    )


def grad(call, args, others):
    return func.grad(loss_of(call), tuple(range(len(args))))(*args)


def jvp(call, args, others):
    return func.jvp(floats(call), args, others)[1]


def jvp_of_jvp(call, args, others):
    return jvp(lambda *x: jvp(lambda *y: (loss_of(call)(*y),), x, others), args, others)


def jvp_of_grad(call, args, others):
    return jvp(lambda *x: grad(call, x, others), args, others)


def grad_of_grad(call, args, others):
    return grad(lambda *x: grad(call, x, others), args, others)


def backward_of_vjp(call, args, others):
    args = leaves(args)
    loss, pull = func.vjp(loss_of(call), *args)
    total = sum(x.sin().sum() for x in pull(loss))
    return torch.autograd.grad(total, args, materialize_grads=True)


def vmap(call, args, others):
    return func.vmap(call, in_dims=1)(*[torch.stack(pair, 1) for pair in zip(args, others, strict=True)])


def vmap_of_grad(call, args, others):
    return vmap(lambda *x: grad(call, x, others), args, others)


def vmap_each(call, args, others):
    """Maps one argument at a time, with per-sample gradients for all of them."""
    results = []
    for i in range(len(args)):
        results += vmap(
            lambda x, i=i: grad(call, (*args[:i], x, *args[i + 1 :]), others),
            args[i : i + 1],
            others[i : i + 1],
        )
    return results


@pytest.mark.parametrize(
    "transform",
    [grad, jvp, jvp_of_jvp, jvp_of_grad, grad_of_grad, backward_of_vjp, vmap, vmap_of_grad, vmap_each],
)
@smooth_cases
def test_transforms(case, device, transform):
    inputs = case.make(device, torch.float64)
    others = case.positional(case.make(device, torch.float64, seed=1))[1]
    actual, expected = (
        transform(*case.positional(inputs, f), others) for f in (case.function, case.reference)
    )
    assert_all_close(actual, expected, case.fill)


@pytest.mark.parametrize("mode", ["eager", "checkpoint", "compiled", "func"])
@for_cases(lambda case: case.thorough and case.editable and case.differentiable(case.make("cpu")))
def test_the_output_may_be_edited_in_place(case, device, mode):
    def edited(call):
        def loss(*args):
            out = call(*args)[0]
            out *= 3
            return out.sin().sum()

        return loss

    inputs = case.make(device, torch.float64)
    ours, args = case.positional(inputs, **case.unchecked)
    plain, numbers = case.positional(inputs, case.reference)[0], tuple(range(len(args)))
    expected = func.grad(lambda *x: (3 * plain(*x)[0]).sin().sum(), numbers)(*args)
    if mode == "func":
        return assert_all_close(func.grad(edited(ours), numbers)(*args), expected)
    loss = edited(ours)
    if mode == "compiled":
        torch.compiler.reset()
        loss = torch.compile(loss, backend="aot_eager")
    total = (
        checkpoint(loss, *leaves(args), use_reentrant=False) if mode == "checkpoint" else loss(*leaves(args))
    )
    assert_all_close(torch.autograd.grad(total, args, materialize_grads=True), expected)
