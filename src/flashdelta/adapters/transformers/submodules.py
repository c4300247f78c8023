"""Whether a module still does just what transformers wrote, so that a kernel may stand in for it."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as registry

from .tracing import is_ordinary

Forwards = Mapping[type, Callable[..., Any]]
_STOCK_PACKAGES = "transformers", "kernels", "torch"  # transformers decorates its layers with the second


def stock_forwards(modeling: ModuleType) -> Forwards:
    """The `forward` of each kind of submodule, less any that another library has already put its own code in."""
    own = [kind for name, kind in vars(modeling).items() if name.endswith(("RMSNormGated", "ForgetGate"))]
    kinds: list[Any] = [kind for kind in own if isinstance(kind, type) and issubclass(kind, nn.Module)]
    kinds += nn.Linear, nn.Conv1d
    return {kind: kind.forward for kind in kinds if is_stock(kind.forward)}


def is_stock(function: Any) -> bool:
    """Whether it, and all that it wraps, came with transformers. `__module__` is copied by wrappers."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    wrapped = getattr(function, "__wrapped__", None)
    return package in _STOCK_PACKAGES and (wrapped is None or is_stock(wrapped))


def is_plain(module: Any, forwards: Forwards) -> bool:
    """Asked on every call, because adapters and hooks come and go. A parametrization changes the module's class."""
    kind = type(module)
    return (
        kind in forwards
        and forwards[kind] is kind.forward
        and "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (registry._global_forward_hooks or registry._global_forward_pre_hooks)
        and all(map(_is_absent_or_ordinary, module._parameters.values()))
    )


def _is_absent_or_ordinary(parameter: Tensor | None) -> bool:
    return parameter is None or is_ordinary(parameter)
