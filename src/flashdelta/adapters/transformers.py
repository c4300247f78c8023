"""Runs the GDN and KDA layers of Hugging Face transformers through flashdelta.

Those layers look up their prefill and decode functions in their own module at each call, so rebinding the two
names reaches every model, whether it was loaded before `patch()` or after.
"""

import importlib
import importlib.util
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..api import Result, decode, prefill

_Kernel = Callable[..., tuple[Tensor, Tensor | None]]

_GDN = {"torch_chunk_gated_delta_rule": prefill, "torch_recurrent_gated_delta_rule": decode}
_KDA = {"chunk_kimi_delta_attention": prefill, "recurrent_kimi_delta_attention": decode}
_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_next": _GDN,
    "qwen3_5": _GDN,
    "qwen3_5_moe": _GDN,
    "qwen4_exp": _GDN,
    "olmo_hybrid": _GDN,
    "kimi_linear": _KDA,
    "glm5_next": _KDA,
    "bailing_hybrid": _KDA,
}

_stock: dict[tuple[ModuleType, str], _Kernel] = {}


def patch() -> list[str]:
    """Take over every GDN and KDA model family that the installed transformers has, and return their names.

    Calls that need gradients still go to the stock code. Patching again changes nothing.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError("transformers is not installed: pip install 'flashdelta[transformers]'")
    patched = []
    for family, calls in _FAMILIES.items():
        package = f"transformers.models.{family}"
        if importlib.util.find_spec(package) is None:
            continue
        module = importlib.import_module(f"{package}.modeling_{family}")
        if missing := [name for name in calls if not hasattr(module, name)]:
            warnings.warn(f"flashdelta leaves {family} unpatched: this transformers has no {missing[0]}", stacklevel=2)
            continue
        for name, call in calls.items():
            if (module, name) not in _stock:
                _stock[module, name] = getattr(module, name)
                setattr(module, name, _replacement(call, _stock[module, name]))
        patched.append(family)
    return patched


def unpatch() -> None:
    """Give every model its stock code back."""
    while _stock:
        (module, name), kernel = _stock.popitem()
        setattr(module, name, kernel)


def _replacement(call: Callable[..., Result], stock: _Kernel) -> _Kernel:
    # Layers forward all of the model's keyword arguments, so unknown ones are expected here and mean nothing to us.
    def kernel(
        query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        inputs, initial_state = (query, key, value, g, beta), options.get("initial_state")
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (*inputs, initial_state)):
            return stock(query, key, value, g=g, beta=beta, **options)
        out, state = call(
            *inputs,
            state=initial_state,
            layout="kv",
            cu_seqlens=options.get("cu_seqlens"),
            l2norm=options.get("use_qk_l2norm_in_kernel", False),
        )
        return out, state if options.get("output_final_state") else None

    return kernel
