"""Checks a workload's results before it is timed."""

import torch

from tests.contract.case import as_tuple

# On the root-mean-square error, over that of the result. The contract suite holds the finer bounds.
LIMITS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# For a layer with many millions of ReLUs. A few inputs round to the other side of 0, and each changes a term.
LIMIT_WITH_RELUS = 1e-3


def _run(function, inputs, grads, backward):
    leaves = [x.detach().requires_grad_(backward and x.is_floating_point()) for x in inputs]
    outputs = as_tuple(function(*leaves))
    grads = grads or [torch.randn_like(out) for out in outputs if backward]
    wanted = {i: x for i, x in enumerate(leaves) if x.requires_grad}
    found = torch.autograd.grad(outputs, list(wanted.values()), grads) if backward else ()
    return [out.detach() for out in outputs], grads, dict(zip(wanted, found, strict=True))


def check(workload, backward):
    """Gives the largest relative error against the definition in float32, or raises if it is too large."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=not workload.has_convolutions):
        return _check(workload, backward)


def _check(workload, backward):
    outputs, grads, input_grads = _run(workload.ours, workload.inputs, None, backward)
    partial = workload.batched and outputs[0].shape[workload.batch_axis] > 2

    def part(x, batched=True):
        x = x[(slice(None),) * workload.batch_axis + ([0, -1],)] if partial and batched else x
        return x.float() if x.is_floating_point() else x

    inputs = [part(x, i in workload.batched) for i, x in enumerate(workload.inputs)]
    expected, _, expected_grads = _run(workload.plain, inputs, [part(grad) for grad in grads], backward)
    pairs = list(zip(outputs, expected, strict=True))
    pairs += [
        (grad, expected_grads[i]) for i, grad in input_grads.items() if i in workload.batched or not partial
    ]
    worst = 0.0
    for actual, right in pairs:
        if not actual.is_floating_point():
            assert torch.equal(part(actual).long(), right.long()), "wrong indices"
            continue
        scale = right[right > -9000].norm()  # leaves out f_similar's fill
        error = ((part(actual) - right).norm() / scale).item()
        assert error <= (workload.limit or LIMITS[workload.inputs[0].dtype]), f"relative error {error:.2g}"
        worst = max(worst, error)
    return worst
