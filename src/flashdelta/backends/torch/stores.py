"""Indexed stores that skip some of their rows without reading the mask back from a device."""

import torch
from torch import Tensor

from ...spec.problem import Problem


def store(target: Tensor, index: tuple[Tensor, ...], values: Tensor, mask: Tensor, *, on_host: bool) -> None:
    """`target[index] = values` where `mask` is set. Each index has the mask's shape, and may be anything elsewhere."""
    if on_host:
        if not mask.all():
            index, values = tuple(axis[mask] for axis in index), values[mask]
        target[index] = values.to(target.dtype)
        return
    if mask.numel() == 0 or target.numel() == 0:
        return
    # Dropping rows would need a sync. Instead a row with nothing to store repeats the store of a row that has one,
    # and if there is none, they all put the first entry's own contents back.
    values, mask = values.flatten(0, mask.ndim - 1).to(target.dtype), mask.flatten()
    source = torch.where(mask, torch.arange(len(mask), device=mask.device), mask.int().argmax())
    any_is_set = mask.any()
    first = target[(0,) * len(index)]
    target[tuple(axis.flatten()[source] * any_is_set for axis in index)] = torch.where(
        any_is_set, values[source], first
    )


def names_a_slot(slots: Tensor, pool: Tensor, null_zero: bool) -> Tensor:
    return (slots >= int(null_zero)) & (slots < len(pool))


def swap_layout(states: Tensor, problem: Problem) -> Tensor:
    """Turn a `[..., K, V]` view into one in the caller's layout, or back."""
    return states.mT if problem.options.layout == "vk" else states
