"""Runs the GDN and KDA layers of Hugging Face transformers through flashdelta.

Each layer class gets a new `forward`, which makes one call from the projections to the gated norm. The convolution
and the two delta-rule functions that the stock `forward` looks up are rebound too, for the calls that the new one hands
back to it, and so are the functions that make the layers' mask and crop their cache.
"""

import gc
import importlib
import importlib.util
import logging
import warnings
from collections.abc import Callable
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import torch

from ...api import decode, prefill
from .families import FAMILIES
from .forward import fused_forward
from .masks import mask_for_layers, masks_for_generate
from .recording import crop_of_kept_tokens
from .submodules import is_stock, stock_forwards
from .tracing import is_exporting
from .unfused import convolution_of_kept_tokens, rule_only
from .wrappers import places_of_stock_forward

__all__ = ["patch", "unpatch"]

_OLDEST, _NEWEST = "5.17", "5.27"
_CONVOLUTION, _MASK = "causal_conv1d_fn", "create_recurrent_attention_mask"
_log = logging.getLogger("flashdelta")
_stock: dict[tuple[int, str], tuple[Any, Callable[..., Any]]] = {}  # by the owner's id, since a cell has no hash
_patched: list[str] = []
_masked: set[str] = set()  # the families whose layers skip masked tokens


def patch() -> list[str]:
    """Take over every GDN and KDA model family that the installed transformers has, and return their names.

    Calls that need gradients still go to the stock code. Patching again changes nothing.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError("transformers is not installed: pip install 'flashdelta[transformers]'")
    version = importlib.import_module("transformers").__version__
    if not _release(_OLDEST) <= _release(version) <= _release(_NEWEST):
        warnings.warn(
            f"flashdelta leaves transformers {version} unpatched: it knows {_OLDEST} to {_NEWEST}", stacklevel=2
        )
        return []
    torch.compiler.assume_constant_result(is_exporting)
    patched, forwards = [], {}
    for name, family in FAMILIES.items():
        package = f"transformers.models.{name}"
        if importlib.util.find_spec(package) is None:
            continue
        module = importlib.import_module(f"{package}.modeling_{name}")
        parts = family.layer, *family.functions, _CONVOLUTION, _MASK
        if missing := [part for part in parts if not hasattr(module, part)]:
            warnings.warn(f"flashdelta leaves {name} unpatched: this transformers has no {missing[0]}", stacklevel=2)
            continue
        layer = getattr(module, family.layer)
        stock = layer.forward
        is_wrapped = not is_stock(stock)
        for owner, attribute in places_of_stock_forward(layer) if is_wrapped else [(layer, "forward")]:
            ours = partial(fused_forward, family, stock_forwards(module), _is_patched, is_wrapped=is_wrapped)
            _replace(owner, attribute, ours)
            _pass_masks(name, module)
        if not is_wrapped:
            forwards[stock] = layer.forward
        elif name not in _masked:
            _log.info("%s keeps the forward that another library gave it, and gets the delta rule alone", family.layer)
        chunked, recurrent = family.functions
        _replace(module, chunked, partial(rule_only, prefill))
        _replace(module, recurrent, partial(rule_only, decode))
        patched.append(name)
    if forwards:
        _rebind_kept_forwards(forwards)
    if patched != _patched:
        _patched[:] = patched
        _log.info("took over the convolution, delta rule and gated norm in transformers' %s", ", ".join(patched))
    return patched


def unpatch() -> None:
    """Give every model its stock code back."""
    _patched.clear()
    _masked.clear()
    while _stock:
        (_, name), (owner, function) = _stock.popitem()
        setattr(owner, name, function)


def _is_patched() -> bool:
    return bool(_patched)


def _replace(owner: Any, name: str, wrap: Callable[..., Any]) -> None:
    if (id(owner), name) not in _stock:
        _stock[id(owner), name] = owner, (stock := getattr(owner, name))
        setattr(owner, name, wrap(stock))


def _pass_masks(family: str, modeling: ModuleType) -> None:
    """Rebind all else that a masked token goes through."""
    _masked.add(family)
    generation, caches = map(importlib.import_module, ("transformers.generation.utils", "transformers.cache_utils"))
    _replace(modeling, _CONVOLUTION, convolution_of_kept_tokens)
    _replace(modeling, _MASK, mask_for_layers)
    _replace(generation, "create_masks_for_generate", partial(masks_for_generate, _masked))
    _replace(caches.LinearAttentionCacheLayerMixin, "crop", crop_of_kept_tokens)


def _rebind_kept_forwards(forwards: dict[Callable[..., Any], Callable[..., Any]]) -> None:
    """accelerate's hooks store a layer's bound `forward` on the layer, where a change to its class does not reach."""
    for method in gc.get_referrers(*forwards):
        if type(method) is MethodType and isinstance(layer := method.__self__, torch.nn.Module):
            for name in [name for name, value in vars(layer).items() if value is method]:
                setattr(layer, name, MethodType(forwards[method.__func__], layer))


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
