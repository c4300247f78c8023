"""One layer's weights and its part of SGLang's pool, as a `Core`."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from ...binding import kept
from ...spec.fusions import GatedNorm, ShortConv
from ...spec.gates import Gates
from ...spec.pool import StatePool
from ..engine import Core
from .qwen import taken_norm


@dataclass(frozen=True, slots=True)
class CachedCore(Core):
    """`cache` is SGLang's view of the layer's buffers, whose windows are `[C, W - 1]` only if `channels_first`."""

    cache: Any
    channels_first: bool


def core_of(layer: Any, route: Any, *, channels_first: bool) -> CachedCore:
    """Asked for on each call, because SGLang may replace a layer's weights while it serves.

    Args:
        route: What the back end's `state_layer` returns.
    """
    norm_weight, eps, activation = _norm_of(layer)
    weights = layer.conv_weights, layer.bias, layer.A_log, layer.dt_bias, norm_weight

    def make(all_layers: Any) -> CachedCore:
        cache = all_layers.at_layer_idx(route.view_layer_id)
        taps, bias, A_log, dt_bias, _ = weights
        # No request gets slot 0. Outside graphs, every padding row names it.
        pool = StatePool(cache.temporal, null_zero=True, history=cache.conv[0] if channels_first else cache.conv[0].mT)
        gates = Gates(A_log=A_log, dt_bias=dt_bias, lower_bound=layer.lower_bound)
        norm = None if norm_weight is None else GatedNorm(norm_weight, eps=eps, activation=activation)
        return CachedCore(pool, ShortConv(taps, bias), gates, norm, cache, channels_first)

    return kept(make, (Core, route.view_layer_id), (route.view.mamba_cache,), weights, (layer.lower_bound, eps))


def _norm_of(layer: Any) -> tuple[Tensor | None, float, Literal["silu", "sigmoid"]]:
    if (norm := taken_norm(layer)) is not None:
        return norm.weight, norm.eps, "sigmoid" if norm.activation == "sigmoid" else "silu"
    *_, weight, eps = getattr(layer, "_k3_fused_decode_args", None) or (None, 0.0)
    return weight, eps, "sigmoid"
