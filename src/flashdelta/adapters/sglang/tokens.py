"""A layer's inputs, from the shapes in which SGLang's models pass them to one row a token."""

from typing import Any

from torch import Tensor

from ..engine import Tokens
from .qwen import split_gate, taken_norm


def tokens_of(layer: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, out: Tensor | None, *, per_channel: bool) -> Tokens:
    """Views of the inputs. `a` and `b` come with a leading 1 or without, and KDA's `a` with its heads apart or not."""
    heads = len(mixed_qkv), layer.num_v_heads
    values = *heads, layer.head_v_dim
    g = a.reshape(*heads, layer.head_k_dim) if per_channel else a.reshape(heads)
    mixed_qkv, gate = (mixed_qkv, None) if taken_norm(layer) is None else split_gate(layer, mixed_qkv)
    return Tokens(mixed_qkv, g, b.reshape(heads), gate, mixed_qkv.new_empty(values) if out is None else out[0])


def with_offered_norm(layer: Any, x: Tokens) -> Tokens:
    """Kimi-K3 and GLM leave the norm's gate on the layer in some steps, and skip their norm if it is marked as used."""
    gate = getattr(layer, "_k3_onorm_gate", None)
    if gate is None or getattr(layer, "_k3_fused_decode_args", None) is None:
        return x
    layer._k3_onorm_consumed = True
    return x._replace(output_gate=gate.reshape(x.out.shape))


def split_projections(layer: Any, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of `mixed_qkv`, `a`, `b` and `z` in the two projections that Qwen3.5's own code hands to a decode."""
    (mixed_qkv, z), (b, a) = split_gate(layer, qkvz), ba.chunk(2, dim=1)
    return mixed_qkv, a, b, z
