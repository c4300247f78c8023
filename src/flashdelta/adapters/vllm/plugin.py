"""The entry point that vLLM calls in each of its processes. It does nothing unless `FLASHDELTA_VLLM=1`."""

import functools
import re
from typing import Any

from ...support.environment import read_switch

SWITCH = "FLASHDELTA_VLLM"
LOGGER = "vllm.flashdelta"  # vLLM prints only its own loggers' information
KNOWN_RELEASES = ("0.33.0", "0.34.0", "0.35.0", "0.36.0")  # any later one is probed as it starts
_OLDEST = 0, 33


def register() -> None:
    """Take over the layers that are built from now on. Calling it again changes nothing."""
    if not read_switch(SWITCH):
        return

    import vllm
    from vllm.platforms import current_platform

    release = re.match(r"(\d+)\.(\d+)\.", vllm.__version__)
    if release and tuple(map(int, release.groups())) < _OLDEST:
        say_left_alone("vLLM's layers", f"it needs vLLM {KNOWN_RELEASES[0]} or later, and this is {vllm.__version__}")
    elif not current_platform.is_cuda_alike():
        say_left_alone("vLLM's layers", "its plugin serves only CUDA and ROCm")
    else:
        try:
            _register_on_first_use()
        except ImportError as error:
            say_left_alone("vLLM's layers", f"vLLM {vllm.__version__} lacks its hook ({error})")


def is_known_release() -> bool:
    import vllm

    return vllm.__version__.partition("+")[0] in KNOWN_RELEASES


def say_left_alone(what: str, why: str) -> None:
    from vllm.logger import init_logger

    init_logger(LOGGER).warning_once("flashdelta leaves %s alone, so vLLM's own kernels run: %s", what, why)


@functools.cache
def _register_on_first_use() -> None:
    """Register each replacement just as its layer is first built.

    Importing vLLM's layers initialises CUDA. At start-up that would happen before vLLM forks its workers, and before
    each has chosen its card.
    """
    from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

    stock_new = PluggableLayer.__new__

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if _is_vllms_delta_rule(cls) and (replacement := _replacement_for(cls)):
            if cls.__name__ not in op_registry_oot:
                PluggableLayer.register_oot(replacement, name=cls.__name__)
            elif op_registry_oot[cls.__name__] is not replacement:
                say_left_alone(cls.__name__, "another plugin replaces it")
        return stock_new(cls, *args, **kwargs)

    PluggableLayer.__new__ = staticmethod(new)


def _is_vllms_delta_rule(layer: type) -> bool:
    return layer.__module__.startswith("vllm.") and any("Delta" in base.__name__ for base in layer.__mro__)


def _replacement_for(layer: type) -> type | None:
    try:
        from .replacements import replacement_for
    except ImportError as error:
        say_left_alone(layer.__name__, f"this vLLM lacks something that the plugin uses ({error})")
        return None
    if (replacement := replacement_for(layer)) is None:
        say_left_alone(layer.__name__, f"it has no replacement for the layer in {layer.__module__}")
    return replacement
