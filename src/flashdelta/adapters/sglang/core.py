"""One layer's weights and its part of SGLang's pool, with the calls that are bound to them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from ...binding import BoundCall, bind, kept
from ...spec.fusions import GatedNorm, ShortConv
from ...spec.gates import Gates
from ...spec.pool import StatePool
from ..packed import split_qkv
from .tokens import Tokens


@dataclass(frozen=True, slots=True)
class Core:
    """`cache` is SGLang's view of the layer's buffers, whose windows are `[C, W - 1]` only if `channels_first`."""

    cache: Any
    channels_first: bool
    pool: StatePool
    conv: ShortConv
    gates: Gates
    norm: GatedNorm | None
    _bound: dict[Hashable, BoundCall[Any]] = field(default_factory=dict, init=False)

    def run(self, call: Callable[..., Any], x: Tokens, *, convolve: bool = True, **rows: Any) -> None:
        """Make a `prefill`, `decode` or `verify`. Tokens outside its rows output zeros."""
        conv, norm = self.conv if convolve else None, None if x.output_gate is None else self.norm
        if (bound := self._bound.get(use := (call, conv, norm))) is None:
            bound = self._bound[use] = bind(call, state=self.pool, gates=self.gates, conv=conv, norm=norm)
        bound(*split_qkv(x.mixed_qkv, self.pool.tensor), x.g, x.beta, gate=x.output_gate, out=x.out, **rows)


def core_of(layer: Any, route: Any, *, channels_first: bool) -> Core:
    """Asked for on each call, because SGLang may replace a layer's weights while it serves.

    Args:
        route: What the back end's `state_layer` returns.
    """
    *_, norm_weight, eps = getattr(layer, "_k3_fused_decode_args", None) or (None, 0.0)
    weights = layer.conv_weights, layer.bias, layer.A_log, layer.dt_bias, norm_weight

    def make(all_layers: Any) -> Core:
        cache = all_layers.at_layer_idx(route.view_layer_id)
        taps, bias, A_log, dt_bias, _ = weights
        # No request gets slot 0. Outside graphs, every padding row names it.
        pool = StatePool(cache.temporal, null_zero=True, history=cache.conv[0] if channels_first else cache.conv[0].mT)
        gates = Gates(A_log=A_log, dt_bias=dt_bias, lower_bound=layer.lower_bound)
        norm = None if norm_weight is None else GatedNorm(norm_weight, eps=eps, activation="sigmoid")
        return Core(cache, channels_first, pool, ShortConv(taps, bias), gates, norm)

    return kept(make, (Core, route.view_layer_id), (route.view.mamba_cache,), weights, (layer.lower_bound, eps))
