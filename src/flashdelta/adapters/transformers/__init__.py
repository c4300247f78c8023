"""Runs the GDN and KDA layers of Hugging Face transformers through flashdelta.

Each layer class gets a new `forward`, which makes one call from the projections to the gated norm. The two delta-rule
functions that the stock `forward` looks up are rebound too, for the calls that the new one hands back to it.
"""

import importlib
import importlib.util
import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from ...api import decode, prefill
from .families import FAMILIES
from .forward import fused_forward
from .rule import rule_only

__all__ = ["patch", "unpatch"]

_OLDEST, _NEWEST = "5.17", "5.27"
_log = logging.getLogger("flashdelta")
_stock: dict[tuple[Any, str], Callable[..., Any]] = {}
_patched: list[str] = []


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
    patched = []
    for name, family in FAMILIES.items():
        package = f"transformers.models.{name}"
        if importlib.util.find_spec(package) is None:
            continue
        module = importlib.import_module(f"{package}.modeling_{name}")
        if missing := [part for part in (family.layer, *family.functions) if not hasattr(module, part)]:
            warnings.warn(f"flashdelta leaves {name} unpatched: this transformers has no {missing[0]}", stacklevel=2)
            continue
        _replace(getattr(module, family.layer), "forward", partial(fused_forward, family, _is_patched))
        chunked, recurrent = family.functions
        _replace(module, chunked, partial(rule_only, prefill))
        _replace(module, recurrent, partial(rule_only, decode))
        patched.append(name)
    if patched != _patched:
        _patched[:] = patched
        _log.info("took over the convolution, delta rule and gated norm in transformers' %s", ", ".join(patched))
    return patched


def unpatch() -> None:
    """Give every model its stock code back."""
    _patched.clear()
    while _stock:
        (owner, name), function = _stock.popitem()
        setattr(owner, name, function)


def _is_patched() -> bool:
    return bool(_patched)


def _replace(owner: Any, name: str, wrap: Callable[..., Any]) -> None:
    if (owner, name) not in _stock:
        stock = _stock[owner, name] = getattr(owner, name)
        setattr(owner, name, wrap(stock))


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
