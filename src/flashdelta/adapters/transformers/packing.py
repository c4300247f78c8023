"""Keeps masked tokens out of a fused call without reading the mask, so that nothing waits for a device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .families import Projected
from .masks import once_a_pass


class _Packing(NamedTuple):
    """An order of a batch's tokens that has the masked ones last, where they are in no sequence."""

    sources: Tensor
    places: Tensor
    offsets: Tensor


def run_packed(rule: Callable[..., Tensor], x: Projected, mask: Tensor, offsets: Tensor | None) -> Tensor:
    order = once_a_pass(_packing, mask) if offsets is None else _packing(mask, offsets)
    q, k, v, g, beta, gate = (batch.flatten(0, 1).index_select(0, order.sources) for batch in x[:6])
    return rule(q, k, v, g, beta, gate, cu_seqlens=order.offsets)[order.places]


def step_with_null_slots(rule: Callable[..., Tensor], x: Projected, mask: Tensor) -> Tensor:
    return rule(*x[:6], slots=once_a_pass(_slots, mask))


def _packing(mask: Tensor, offsets: Tensor | None = None) -> _Packing:
    keep = mask.bool().flatten()
    indices, kept_before = torch.arange(keep.size(0), device=keep.device), pad(keep.cumsum(0), (1, 0))
    places = torch.where(keep, kept_before[:-1], kept_before[-1] + indices - kept_before[:-1])
    if offsets is None:
        offsets = kept_before[:: mask.size(1)].contiguous()
    else:
        inside = offsets.clamp(0, keep.size(0))
        offsets = torch.where(inside == offsets, kept_before[inside], offsets)  # bad ones are the call's to report
    return _Packing(torch.empty_like(places).scatter_(0, places, indices), places.view(mask.shape), offsets)


def _slots(mask: Tensor) -> Tensor:
    return torch.where(mask[:, 0].bool(), torch.arange(mask.size(0), device=mask.device), -1)
