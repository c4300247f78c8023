"""Takes the gated norm of Qwen3.5's layers, which SGLang runs outside its back end.

A layer that we take passes its whole `qkvz` projection as `mixed_qkv`, and gets back the norm's output. The gate
travels with the tokens because a prefill graph replays the back end's call without the layer's code.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_observability
from torch import Tensor
from torch.nn.functional import pad

from .plugin import log

_NORM = "flashdelta_norm"


def take_norms(model: torch.nn.Module) -> None:
    modules = list(filter(_is_qwens_layer, model.modules()))
    if refusal := next(filter(None, map(_refusal, modules)), None):
        log.warning("flashdelta leaves the norm of Qwen3.5's layers alone: %s", refusal)
        return
    for module in modules:
        vars(module.attn)[_NORM] = module.norm  # as a submodule, it would give its weight a second name
        module.forward = functools.partial(_forward, module)


def taken_norm(layer: Any) -> Any:
    """The norm that follows this `RadixLinearAttention`, if it is ours to apply, or else None."""
    return getattr(layer, _NORM, None)


def split_gate(layer: Any, qkvz: Tensor) -> tuple[Tensor, Tensor]:
    """Views of `mixed_qkv` and `z`."""
    channels = layer.q_dim + layer.k_dim + layer.v_dim
    return qkvz[:, :channels], qkvz[:, channels:].unflatten(1, (layer.num_v_heads, layer.head_v_dim))


def run_stock(forward: Callable[..., Any], layer: Any, batch: Any, qkvz: Any, a: Tensor, b: Tensor, **kw: Any) -> Any:
    """A call of SGLang's own back end, with the copies before it and the norm after it if we took those."""
    if (norm := taken_norm(layer)) is None:
        return forward(layer, batch, qkvz, a, b, **kw)
    mixed_qkv, z = split_gate(layer, qkvz)
    out = forward(layer, batch, mixed_qkv.contiguous(), a.contiguous(), b.contiguous(), **kw).reshape(-1, z.size(2))
    gate = z.flatten(0, 1)
    return norm(pad(out, (0, 0, 0, len(gate) - len(out))), gate).view(1, *z.shape)


def _is_qwens_layer(module: Any) -> bool:
    """One that we have not yet taken. Its class is not imported, since other models need none of its requirements."""
    return getattr(module.forward, "__qualname__", "") == "Qwen3_5GatedDeltaNet.forward"


def _refusal(module: Any) -> str | None:
    watching = get_observability()
    if watching.forward_hooks or watching.debug_tensor_dump_output_folder:
        return "--forward-hooks and tensor dumps would miss it"
    if hasattr(module.forward, "__wrapped__"):
        return "another plugin hooks them"
    if module.norm.activation not in ("swish", "silu", "sigmoid"):
        return f"its gate's activation is {module.norm.activation}"
    return None


def _forward(module: Any, hidden_states: Tensor, forward_batch: Any) -> Any:
    qkvz, ba = module._forward_input_proj(hidden_states)
    b, a = ba.chunk(2, dim=1)
    out = module.attn(forward_batch, mixed_qkv=qkvz, a=a, b=b)
    return module.out_proj(out.view(len(qkvz), module.attn.v_dim))[0]
