"""The short convolution. It reads a row's `trail`: the window before the row, then the row's own inputs."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from ...spec.operands import Operands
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


def chain_taps(trail: Tensor, length: int) -> Iterable[Tensor]:
    """The taps of a trail's last `length` entries, where each follows the one before."""
    return trail.unfold(1, length, 1).permute(1, 0, 3, 2).unbind()


def convolve_chain(window: Tensor, inputs: Inputs, x: Operands) -> tuple[Inputs, Tensor]:
    """`convolve` for tokens that each follow the one before. Also return their trail."""
    trail = trail_of(window, inputs)
    return convolve(inputs, chain_taps(trail, inputs.q.size(1)), x), trail


def convolve(inputs: Inputs, taps: Iterable[Tensor], x: Operands) -> Inputs:
    """Replace q, k and v."""
    assert x.conv_weight is not None
    return Inputs._make((*split_like(mix(taps, x.conv_weight, x.conv_bias), *inputs[:3]), *inputs[3:]))


def mix(taps: Iterable[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """The activated output. `taps` are the W tensors, each `[rows, T, C]`, that the weight's columns multiply."""
    weight = weight if weight.ndim == 3 else weight.unsqueeze(1)
    columns = weight.permute(2, 1, 0).contiguous().float().unbind()  # PyTorch's own path for 2 axes is slower
    (tap, column), *later = zip(taps, columns, strict=True)
    total = tap * column if bias is None else torch.addcmul(bias.float().contiguous(), tap, column)
    for tap, column in later:
        total.addcmul_(tap, column)
    return functional.silu(total, inplace=True)


def split_like(mixed: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = q.size(2) * q.size(3), v.size(2) * v.size(3)
    parts = mixed.split_with_sizes((keys, keys, values), 2)
    return parts[0].view_as(q), parts[1].view_as(k), parts[2].view_as(v)
