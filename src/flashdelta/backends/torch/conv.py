"""The short convolution. It reads a row's `trail`: the window before the row, then the row's own inputs."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from ...call import Operands
from .tokens import Inputs


def trail_of(window: Tensor, inputs: Inputs) -> Tensor:
    """`[rows, W - 1 + T, C]`, in fp32."""
    return torch.cat((window, torch.cat([t.flatten(2) for t in inputs[:3]], dim=2)), dim=1)


def entries(trail: Tensor, which: Tensor) -> Tensor:
    """Each row's own choice of entries: `[rows, n]` indices give `[rows, n, C]`."""
    return trail.gather(1, which[..., None].expand(-1, -1, trail.size(2)))


def window_after(trail: Tensor, tokens: Tensor, size: int) -> Tensor:
    """The window after each row's count of a chain's tokens."""
    return entries(trail, tokens[:, None] + torch.arange(size, device=trail.device))


def tap_entries(parents: Tensor, width: int) -> Tensor:
    """`[rows, T, W]`: where in the trail each token finds its nearest ancestors, oldest first, and then itself."""
    rows, length = parents.shape
    entry = torch.arange(width - 1 + length, device=parents.device).expand(rows, -1)
    previous = torch.cat((entry[:, : width - 1] - 1, parents + width - 1), dim=1)
    taps = [entry[:, width - 1 :]]
    while len(taps) < width:
        taps.insert(0, previous.gather(1, taps[0]))
    return torch.stack(taps, dim=2)


def convolve(inputs: Inputs, taps: Iterable[Tensor], x: Operands) -> Inputs:
    """Replace q, k and v. `taps` are the W tensors, each `[rows, T, C]`, that the weight's columns multiply."""
    assert x.conv_weight is not None
    weight = x.conv_weight.flatten(1).T.float().contiguous()
    total = weight.new_zeros(*inputs.q.shape[:2], weight.size(1))
    if x.conv_bias is not None:
        total += x.conv_bias
    for tap, column in zip(taps, weight, strict=True):
        total.addcmul_(tap, column)
    shapes = [t.shape[2:] for t in inputs[:3]]
    parts = functional.silu(total, inplace=True).split([shape.numel() for shape in shapes], dim=2)
    q, k, v = (part.unflatten(2, shape) for part, shape in zip(parts, shapes, strict=True))
    return inputs._replace(q=q, k=k, v=v)
