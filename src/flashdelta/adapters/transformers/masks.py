"""The mask that a model hands to its layers, and the work on it that they share."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor

from .tracing import needs_pytorch_operations

_Derived = TypeVar("_Derived")
_LAYER_TYPE = "linear_attention"


def once_a_pass(derive: Callable[..., _Derived], mask: Tensor, *settings: int) -> _Derived:
    """The layers share the work on a mask made for one pass. Any other may have changed since the last call."""
    derived = None if torch.compiler.is_compiling() else getattr(mask, "flashdelta_derived", None)
    if derived is None:
        return derive(mask, *settings)
    if (key := (derive, *settings)) not in derived:
        derived[key] = derive(mask, *settings)
    return derived[key]


def is_readable(mask: Tensor) -> bool:
    """Only a mask on the host can be read for free."""
    return mask.is_cpu and not (torch.compiler.is_compiling() or needs_pytorch_operations(mask))


def is_known_to_keep_all(mask: Tensor) -> bool:
    return once_a_pass(is_readable, mask) and bool(mask.all())


def mask_for_layers(stock: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """Stands in for the function that makes a model's mask for these layers."""

    def create(config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, *rest: Any, **options: Any) -> Any:
        mask = stock(config, inputs_embeds, attention_mask, *rest, **options)
        return _completed(mask, attention_mask, inputs_embeds.size(1))

    return create


def masks_for_generate(families: Collection[str], stock: Callable[..., Any]) -> Callable[..., Any]:
    """Stands in for the function that makes every model's masks ahead of it, where the cache is static."""

    def create(config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, *rest: Any, **options: Any) -> Any:
        masks = stock(config, inputs_embeds, attention_mask, *rest, **options)
        packages = {kind.__module__.rpartition(".")[0] for kind in type(config.get_text_config()).__mro__}
        is_ours = any(f"transformers.models.{family}" in packages for family in families)
        if is_ours and isinstance(masks, dict) and _LAYER_TYPE in masks:
            masks[_LAYER_TYPE] = _completed(masks[_LAYER_TYPE], attention_mask, inputs_embeds.size(1))
        return masks

    return create


def _completed(mask: Tensor | None, whole: Tensor | None, tokens: int) -> Tensor | None:
    """transformers drops the mask of a single token."""
    known: dict[Any, Any] = {}
    if mask is None and whole is not None and whole.ndim == 2 and tokens == 1:
        if is_known_to_keep_all(last := whole[:, -1:]):
            return None
        mask = last.clone(memory_format=torch.contiguous_format)  # a compiled step would see the strides grow
        known[is_known_to_keep_all,] = False
    if mask is not None and mask is not whole and not torch.compiler.is_compiling():
        vars(mask)["flashdelta_derived"] = known
    return mask
