"""Registers flashdelta with the dispatcher of flash-linear-attention (FLA) 0.6, so that FLA's own functions run on it.

The dispatcher asks a verifier before each call. One that is refused goes to FLA's next back end, or to its own kernels.
"""

import contextlib
import contextvars
import importlib
import importlib.util
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ..spec.problem import Phase, Rule
from .fla.route import Route

__all__ = ["register"]

_VERSION = "0.6."
_PRIORITY = 2  # lower wins, and the optional GPU back ends that FLA ships have 3
_DISABLING_VARIABLE = "FLA_DISABLE_BACKEND_DISPATCH"

_log = logging.getLogger(__name__)
_probing = contextvars.ContextVar("probing", default=False)


class _Hook(NamedTuple):
    operation: str
    module: str
    phase: Phase
    rule: Rule


class _Reached(Exception):
    """Ends a probe as soon as the dispatcher turns to flashdelta."""


_HOOKS = {
    "chunk_gated_delta_rule": _Hook("gated_delta_rule", "chunk", "prefill", "gdn"),
    "chunk_kda": _Hook("kda", "chunk", "prefill", "kda"),
    "fused_recurrent_kda_fwd": _Hook("kda", "fused_recurrent", "decode", "kda"),
    "fused_recurrent_gdn2_fwd": _Hook("gdn2", "fused_recurrent", "decode", "gdn2"),
}

_registered: list[str] = []


def register() -> list[str]:
    """Take over the delta-rule functions that FLA's dispatcher exposes, and return the names of those that it did.

    A warning names any other. Calls that need gradients, or that flashdelta does not serve, stay FLA's. So does every
    call while `FLA_FLASHDELTA=0`. Registering again changes nothing.
    """
    if _registered:
        return list(_registered)
    if importlib.util.find_spec("fla") is None:
        raise ModuleNotFoundError("FLA is not installed: pip install fla-core")
    version = getattr(importlib.import_module("fla"), "__version__", "unknown")
    if not version.startswith(_VERSION):
        warnings.warn(f"flashdelta leaves FLA {version} as it is: it knows {_VERSION}x only", stacklevel=2)
        return []

    _registered[:] = [name for name, hook in _HOOKS.items() if _take_over(name, hook)]
    if _registered:
        _log.info("flashdelta took over %s in FLA %s", ", ".join(_registered), version)
    if missed := [name for name in _HOOKS if name not in _registered]:
        is_disabled = os.environ.get(_DISABLING_VARIABLE) == "1"
        reason = f"{_DISABLING_VARIABLE} is set" if is_disabled else "its dispatcher does not offer those calls"
        warnings.warn(f"flashdelta leaves {', '.join(missed)} to FLA {version}: {reason}", stacklevel=2)
    return list(_registered)


def _take_over(name: str, hook: _Hook) -> bool:
    function = getattr(importlib.import_module(f"fla.ops.{hook.operation}.{hook.module}"), name, None)
    if function is None:
        return False
    dispatcher, route = importlib.import_module("fla.backends"), Route(name, function, hook.phase, hook.rule)
    identity = {"backend_type": "flashdelta", "env_var": "FLA_FLASHDELTA", "priority": _PRIORITY}
    methods = {name: route.serve, f"{name}_verifier": route.verify, "is_available": staticmethod(_is_available)}
    backend = type("FlashdeltaBackend", (dispatcher.BaseBackend,), identity | methods)
    # From 0.6.1 each function has its own registry. In 0.6.0 most share their operation's, and raise KeyError here.
    for target in (function, hook.operation):
        with contextlib.suppress(KeyError):
            dispatcher.register(target)(backend)
        if _reaches_us(function):
            return True
    return False


def _reaches_us(function: Callable[..., Any]) -> bool:
    """FLA also accepts a registration that no function will ever consult, so only a call can tell."""
    outer = _probing.set(True)
    try:
        with contextlib.suppress(TypeError):  # FLA's own function got the call, and misses its arguments
            function()
    except _Reached:
        return True
    finally:
        _probing.reset(outer)
    return False


def _is_available() -> bool:
    """The dispatcher's first question to a back end, ahead of its switch, its verifier and its log."""
    if _probing.get():
        raise _Reached
    return True
