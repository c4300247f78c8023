"""Keeps masked tokens out of a fused call. Nothing here waits for a device."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from .tracing import needs_pytorch_operations

_Derived = TypeVar("_Derived")


class Packing(NamedTuple):
    """An order of a batch's tokens that has the masked ones last, where they are in no sequence."""

    sources: Tensor
    places: Tensor
    offsets: Tensor

    def pack(self, batch: Tensor) -> Tensor:
        return batch.flatten(0, 1).index_select(0, self.sources)

    def unpack(self, tokens: Tensor) -> Tensor:
        return tokens[self.places]


def packing(mask: Tensor, offsets: Tensor | None = None) -> Packing:
    keep = mask.bool().flatten()
    indices, kept_before = torch.arange(keep.size(0), device=keep.device), pad(keep.cumsum(0), (1, 0))
    places = torch.where(keep, kept_before[:-1], kept_before[-1] + indices - kept_before[:-1])
    if offsets is None:
        offsets = kept_before[:: mask.size(1)].contiguous()
    else:
        inside = offsets.clamp(0, keep.size(0))
        offsets = torch.where(inside == offsets, kept_before[inside], offsets)  # bad ones are the call's to report
    return Packing(torch.empty_like(places).scatter_(0, places, indices), places.view(mask.shape), offsets)


def leading_blanks(mask: Tensor) -> Tensor | None:
    """The masked tokens, if every row has them only at its start. This reads the mask."""
    blanks = mask == 0
    return None if (blanks[:, 1:] > blanks[:, :-1]).any() else blanks


def blanked(batch: Tensor, blanks: Tensor) -> Tensor:
    return batch.masked_fill(blanks.view(*blanks.shape, *[1] * (batch.ndim - 2)), 0)


def step_slots(mask: Tensor) -> Tensor:
    """For one token a row: a masked row gets a null slot."""
    return torch.where(mask[:, 0].bool(), torch.arange(mask.size(0), device=mask.device), -1)


def once_a_pass(derive: Callable[[Tensor], _Derived], mask: Tensor) -> _Derived:
    """The layers share the work on a mask from `mask_for_layers`. Any other may have changed since the last call."""
    derived = None if torch.compiler.is_compiling() else getattr(mask, "flashdelta_derived", None)
    if derived is None:
        return derive(mask)
    if derive not in derived:
        derived[derive] = derive(mask)
    return derived[derive]


def is_readable(mask: Tensor) -> bool:
    """Only a mask on the host can be read for free."""
    return mask.is_cpu and not (torch.compiler.is_compiling() or needs_pytorch_operations(mask))


def is_known_to_keep_all(mask: Tensor) -> bool:
    return is_readable(mask) and bool(mask.all())


def mask_for_layers(stock: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """Stands in for the function that makes a model's mask for these layers, which drops that of a single token."""

    def create(config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, *rest: Any, **options: Any) -> Any:
        mask = stock(config, inputs_embeds, attention_mask, *rest, **options)
        if mask is None and attention_mask is not None and attention_mask.ndim == 2 and inputs_embeds.size(1) == 1:
            last = attention_mask[:, -1:]
            mask = None if is_known_to_keep_all(last) else last
        if mask is not None and mask is not attention_mask and not torch.compiler.is_compiling():
            vars(mask)["flashdelta_derived"] = {}
        return mask

    return create
