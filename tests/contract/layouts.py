"""Ways to lay a tensor out in memory."""


def sliced(x):
    room = x.new_zeros([2 * size + 1 for size in x.shape])
    return room[(slice(1, None, 2),) * x.dim()].copy_(x)


def reversed_axes(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


def channels_first(x):
    count = 2 if x.dim() == 5 else 1
    last, early = list(range(x.dim() - count, x.dim())), list(range(1, 1 + count))
    return x.movedim(last, early).contiguous().movedim(early, last) if x.dim() > 2 else x


def odd_offset(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)


def expanded(x):
    """Repeats the batch of a map, or the heads of points: were all keys equal, some gradients would be 0."""
    return x.narrow(int(x.dim() == 3), 0, 1).expand_as(x) if x.is_floating_point() and x.dim() > 2 else x


def one_number(x):
    return x.flatten()[:1].reshape([1] * x.dim()).expand_as(x)


def far_apart(x):
    """Spreads the first axis over more than 2^31 elements, of which few are ever touched."""
    if x.dim() < 2 or len(x) < 2 or not x.is_floating_point():
        return x
    step = (2**31 // (len(x) - 1) // 64 + 1) * 64 + x[0].numel() * 8
    room = x.new_empty(step * (len(x) - 1) + x[0].numel())
    return room.as_strided(x.shape, (step, *x[0].contiguous().stride())).copy_(x)
