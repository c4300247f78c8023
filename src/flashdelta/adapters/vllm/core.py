"""A layer's convolution, recurrence and norm, over some of a batch's tokens."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ...binding import BoundCall, bind, kept
from ...spec.faults import Fault
from ...spec.fusions import GatedNorm, ShortConv
from ...spec.gates import Gates
from ...spec.pool import StatePool
from .packed import split_qkv


class Tokens(NamedTuple):
    """A layer's raw inputs and its output, each with one row a token."""

    mixed_qkv: Tensor
    g: Tensor
    beta: Tensor
    output_gate: Tensor | None  # None where vLLM applies the norm itself
    out: Tensor

    def between(self, start: int, end: int | None = None) -> "Tokens":
        if start == 0 and end in (None, len(self.out)):
            return self
        return Tokens._make(t if t is None else t[start:end] for t in self)

    def gathered(self, indices: Tensor) -> "Tokens":
        """Copies of these tokens' inputs, and room for their output."""
        inputs = (t if t is None else t.index_select(0, indices) for t in self[:-1])
        return Tokens._make((*inputs, self.out.new_empty(len(indices), *self.out.shape[1:])))


@dataclass(frozen=True, slots=True)
class Core:
    """A layer's weights and cache. `norm` has no gate."""

    pool: StatePool
    conv: ShortConv
    gates: Gates
    norm: GatedNorm
    _bound: dict[Hashable, BoundCall[Any]] = field(default_factory=dict, init=False)

    def run(self, call: Callable[..., Any], x: Tokens, tolerate: Fault | None = None, **rows: Any) -> None:
        """Make a `prefill`, `decode` or `verify`. Tokens outside its rows output zeros."""
        norm = None if x.output_gate is None else self.norm
        if (bound := self._bound.get(use := (call, norm, tolerate))) is None:
            bound = bind(call, state=self.pool, gates=self.gates, conv=self.conv, norm=norm, tolerate=tolerate)
            self._bound[use] = bound
        bound(*split_qkv(x.mixed_qkv, self.pool.tensor), x.g, x.beta, gate=x.output_gate, out=x.out, **rows)


def core_of(
    layer: Any,
    cache: Sequence[Tensor],
    norm: Any,
    *,
    lower_bound: float | None,
    channels_first: bool,
) -> Core:
    """Asked for on each call, because vLLM may give a layer another cache or other weights at any time."""
    conv = layer.conv1d
    weights = conv.weight, conv.bias, layer.A_log, layer.dt_bias, norm.weight

    def make(history: Tensor, states: Tensor) -> Core:
        taps, bias, A_log, dt_bias, norm_weight = weights
        return Core(
            StatePool(states, null_zero=True, history=history if channels_first else history.mT, rolling=True),
            ShortConv(taps, bias),
            Gates(A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound),
            GatedNorm(norm_weight, eps=norm.eps, activation=norm.activation),
        )

    return kept(make, Core, tuple(cache), weights, (lower_bound, channels_first, norm.eps, norm.activation))
