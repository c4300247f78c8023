"""The entry point that vLLM calls in each of its processes. It does nothing unless `FLASHDELTA_VLLM=1`."""

import functools
import importlib
from typing import Any

from ...support.environment import is_switched_on

SWITCH = "FLASHDELTA_VLLM"
LOGGER = "vllm.flashdelta"  # vLLM prints only its own loggers' information
_RELEASE = "0.33"

# Each of vLLM's layers, and the module that has its replacement.
_REPLACEMENTS = {
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention": "qwen",
    "vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention": "kimi_linear",
    "vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention": "kimi_k3",
}


def register() -> None:
    """Take over the layers that are built from now on. Calling it again changes nothing."""
    if not is_switched_on(SWITCH, default=False):
        return

    import vllm
    from vllm.logger import init_logger
    from vllm.platforms import current_platform

    warn = functools.partial(init_logger(LOGGER).warning_once, "flashdelta leaves vLLM's layers alone: %s")
    if not vllm.__version__.startswith(f"{_RELEASE}."):
        warn(f"it knows vLLM {_RELEASE}, and this is {vllm.__version__}")
    elif not current_platform.is_cuda():
        warn("its plugin serves only the CUDA platform")
    else:
        _register_on_first_use()


@functools.cache
def _register_on_first_use() -> None:
    """Register each replacement just as its layer is first built.

    Importing vLLM's layers initialises CUDA. At start-up that would happen before vLLM forks its workers, and before
    each has chosen its card.
    """
    from vllm.logger import init_logger
    from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

    stock_new, warn = PluggableLayer.__new__, init_logger(LOGGER).warning_once

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if module := _REPLACEMENTS.get(f"{cls.__module__}.{cls.__name__}"):
            replacement = importlib.import_module(f".{module}", __package__).FlashDeltaAttention
            if cls.__name__ not in op_registry_oot:
                PluggableLayer.register_oot(replacement, name=cls.__name__)
            elif op_registry_oot[cls.__name__] is not replacement:
                warn("flashdelta leaves %s alone: another plugin replaces it", cls.__name__)
        return stock_new(cls, *args, **kwargs)

    PluggableLayer.__new__ = staticmethod(new)
