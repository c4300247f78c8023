"""Where each model family keeps its layer's parts, and how its projections become a call's inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ...spec.gates import Gates
from .submodules import Forwards, is_plain

_RawDecay = tuple[Tensor, float | None]  # the projection, and the lower bound of its activation


class Projected(NamedTuple):
    """`[B, T, heads, ...]` each, before any convolution or activation."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    output_gate: Tensor
    gates: Gates


class Family(NamedTuple):
    """A projection, and the names of the layer's class, its prefill and decode functions, and two of its modules."""

    project: Callable[[Any, Tensor, Forwards], Projected]
    layer: str
    functions: tuple[str, str]
    norm: str = "o_norm"
    out_proj: str = "o_proj"

    def head_sizes(self, layer: Any) -> tuple[int, int]:
        return (layer.head_dim, layer.head_dim) if self.functions == _KDA else (layer.head_k_dim, layer.head_v_dim)

    def call_norm(self, norm: Any, out: Tensor, gate: Tensor) -> Tensor:
        """With the shapes that the stock layer passes, since a hook or a wrapper sees them."""
        return norm(out, gate) if self.functions == _KDA else norm(out.flatten(0, 2), gate.flatten(0, 2))


def _heads(flat: Tensor, size: int) -> Tensor:
    batch, tokens, channels = flat.shape
    return flat.view(batch, tokens, channels // size, size)


def _qwen3_5(layer: Any, hidden: Tensor, _: Forwards) -> Projected:
    keys, values = layer.head_k_dim, layer.head_v_dim
    mixed = layer.in_proj_qkv(hidden)
    if keys == values:  # two views fewer, which an eager step notices
        q, k, v = _heads(mixed, keys).split_with_sizes((layer.num_k_heads, layer.num_k_heads, layer.num_v_heads), 2)
    else:
        q, k, v = mixed.split_with_sizes((layer.key_dim, layer.key_dim, layer.value_dim), 2)
        q, k, v = _heads(q, keys), _heads(k, keys), _heads(v, values)
    g, beta, gate = layer.in_proj_a(hidden), layer.in_proj_b(hidden), _heads(layer.in_proj_z(hidden), values)
    return Projected(q, k, v, g, beta, gate, Gates(A_log=layer.A_log, dt_bias=layer.dt_bias))


def _qwen3_next(layer: Any, hidden: Tensor, _: Forwards) -> Projected:
    q, k, v, gate, beta, g = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    return Projected(q, k, v, g, beta, gate, Gates(A_log=layer.A_log, dt_bias=layer.dt_bias))


def _olmo(layer: Any, hidden: Tensor, _: Forwards) -> Projected:
    q, k = (_heads(project(hidden), layer.head_k_dim) for project in (layer.q_proj, layer.k_proj))
    v, gate = (_heads(project(hidden), layer.head_v_dim) for project in (layer.v_proj, layer.g_proj))
    gates = Gates(A_log=layer.A_log, dt_bias=layer.dt_bias, allow_neg_eigval=layer.allow_neg_eigval)
    return Projected(q, k, v, layer.a_proj(hidden), layer.b_proj(hidden), gate, gates)


def _kimi(layer: Any, hidden: Tensor, forwards: Forwards) -> Projected:
    return _kda(layer, hidden, forwards, _kimi_decay, layer.g_b_proj(layer.g_a_proj(hidden)))


def _glm(layer: Any, hidden: Tensor, forwards: Forwards) -> Projected:
    return _kda(layer, hidden, forwards, _glm_decay, layer.g_b_proj(layer.g_a_proj(hidden)))


def _bailing(layer: Any, hidden: Tensor, forwards: Forwards) -> Projected:
    return _kda(layer, hidden, forwards, _bailing_decay, layer.g_proj(hidden))


def _kimi_decay(decay: Any, hidden: Tensor) -> _RawDecay:
    return decay.f_b_proj(decay.f_a_proj(hidden)), None


def _glm_decay(decay: Any, hidden: Tensor) -> _RawDecay:
    return decay.f_b_proj(decay.f_a_proj(hidden)), decay.safe_gate_lower_bound


def _bailing_decay(decay: Any, hidden: Tensor) -> _RawDecay:
    return decay.f_proj(hidden), decay.lower_bound if decay.safe_gate else None


def _kda(
    layer: Any, hidden: Tensor, forwards: Forwards, raw_decay: Callable[[Any, Tensor], _RawDecay], gate: Tensor
) -> Projected:
    size, decay = layer.head_dim, layer.forget_gate
    q, k, v = (_heads(project(hidden), size) for project in (layer.q_proj, layer.k_proj, layer.v_proj))
    if is_plain(decay, forwards):
        flat, lower_bound = raw_decay(decay, hidden)
        g, gates = _heads(flat, size), Gates(A_log=decay.A_log, dt_bias=decay.dt_bias, lower_bound=lower_bound)
    else:
        g, gates = decay(hidden), Gates()
    return Projected(q, k, v, g, layer.b_proj(hidden), _heads(gate, size), gates)


_GDN = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
_KDA = "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"
FAMILIES = {
    "qwen3_next": Family(_qwen3_next, "Qwen3NextGatedDeltaNet", _GDN, "norm", "out_proj"),
    "qwen3_5": Family(_qwen3_5, "Qwen3_5GatedDeltaNet", _GDN, "norm", "out_proj"),
    "qwen3_5_moe": Family(_qwen3_5, "Qwen3_5MoeGatedDeltaNet", _GDN, "norm", "out_proj"),
    "qwen4_exp": Family(_qwen3_5, "Qwen4ExpTextGatedDeltaNet", _GDN, "norm", "out_proj"),
    "qwen4": Family(_qwen3_5, "Qwen4TextGatedDeltaNet", _GDN, "norm", "out_proj"),
    "qwen4_moe": Family(_qwen3_5, "Qwen4MoeTextGatedDeltaNet", _GDN, "norm", "out_proj"),
    "lara_mini": Family(_qwen3_5, "LaraMiniGatedDeltaNet", _GDN, "norm", "out_proj"),
    "olmo_hybrid": Family(_olmo, "OlmoHybridGatedDeltaNet", _GDN),
    "kimi_linear": Family(_kimi, "KimiLinearDeltaAttention", _KDA),
    "glm5_next": Family(_glm, "Glm5NextTextLinearAttention", _KDA),
    "bailing_hybrid": Family(_bailing, "BailingHybridDeltaAttention", _KDA),
}
