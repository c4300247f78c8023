"""The entry point that SGLang calls in each of its processes. It does nothing unless `FLASHDELTA_SGLANG=1`."""

import logging
import pkgutil
from typing import Any

from ...support.environment import read_switch

SWITCH = "FLASHDELTA_SGLANG"
_RELEASE = "1.0"
_BACKEND_FACTORY = "sglang.srt.layers.attention.attention_registry._create_linear_attention_backend"

log = logging.getLogger("flashdelta.sglang")


def register() -> None:
    """Take over the back ends that are built from now on, or else stop the process."""
    try:
        if read_switch(SWITCH):
            _hook_known_release()
    except Exception as error:
        # SGLang would log any `Exception`, and go on to serve with its own kernels.
        raise SystemExit(f"flashdelta's plugin failed: {error!r}. Unset {SWITCH} to run without it.") from error


def _hook_known_release() -> None:
    import sglang

    if not sglang.__version__.startswith(f"{_RELEASE}."):
        log.warning("flashdelta leaves SGLang alone: it knows SGLang %s, and this is %s", _RELEASE, sglang.__version__)
        return

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    pkgutil.resolve_name(_BACKEND_FACTORY)  # SGLang looks for it later, and only logs that it is missing
    HookRegistry.register(_BACKEND_FACTORY, _after_building, HookType.AFTER)


def _after_building(backend: Any, runner: Any, fallback: type) -> None:
    from .takeover import take_over  # it imports SGLang's kernels, which only the workers need

    take_over(backend, runner)
