"""A layer's convolution, recurrence and norm, over some of a batch's tokens."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...api import prefill
from ...binding import BoundCall, bind, kept
from ...spec.faults import Fault
from ...spec.fusions import GatedNorm, ShortConv
from ...spec.gates import Gates
from ...spec.pool import StatePool
from ..packed import split_qkv

# vLLM's own kernels skip a row whose count is out of range. And its dummy runs share slots, which may hold any cursor.
_TOLERATED = Fault.ACCEPTED | Fault.SHARED_SLOT | Fault.CURSOR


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

    def zero_from(self, first: int) -> None:
        if first < len(self.out):
            self.out[first:].zero_()


class Parts(NamedTuple):
    """What a layer computes with, whatever it calls them."""

    convs: Sequence[Any]  # one module for all the channels, or one each for q, k and v
    norm: Any
    A_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None = None
    doubles_beta: bool = False


@dataclass(frozen=True, slots=True)
class Core:
    """A layer's weights and cache. `norm` has no gate."""

    pool: StatePool
    conv: ShortConv
    gates: Gates
    norm: GatedNorm
    batch_invariant: bool = False
    _bound: dict[Hashable, BoundCall[Any]] = field(default_factory=dict, init=False)

    def run(self, call: Callable[..., Any], x: Tokens, **rows: Any) -> None:
        """Make a `prefill`, `decode` or `verify`. Tokens outside its rows output zeros."""
        norm = None if x.output_gate is None else self.norm
        if (bound := self._bound.get(use := (call, norm))) is None:
            bound = self._bound[use] = bind(
                call,
                state=self.pool,
                gates=self.gates,
                conv=self.conv,
                norm=norm,
                batch_invariant=self.batch_invariant and call is prefill,
                tolerate=_TOLERATED,
            )
        bound(*split_qkv(x.mixed_qkv, self.pool.tensor), x.g, x.beta, gate=x.output_gate, out=x.out, **rows)


def core_of(parts: Parts, cache: Sequence[Tensor], *, channels_first: bool, batch_invariant: bool) -> Core:
    """Asked for on each call, because vLLM may give a layer another cache or other weights at any time."""
    convs, norm, A_log, dt_bias, lower_bound, doubles_beta = parts
    taps, biases, norm_weight = [conv.weight for conv in convs], [conv.bias for conv in convs], norm.weight

    def make(history: Tensor, states: Tensor) -> Core:
        rates = A_log if A_log.ndim == 1 else A_log.view(-1)
        return Core(
            StatePool(states, null_zero=True, history=history if channels_first else history.mT, rolling=True),
            ShortConv(_joined(taps), None if biases[0] is None else _joined(biases)),
            Gates(A_log=rates, dt_bias=dt_bias, lower_bound=lower_bound, allow_neg_eigval=doubles_beta),
            GatedNorm(norm_weight, eps=norm.eps, activation="silu" if norm.activation == "swish" else norm.activation),
            batch_invariant,
        )

    settings = lower_bound, doubles_beta, norm.eps, norm.activation, channels_first, batch_invariant
    return kept(make, Core, (cache[0], cache[1]), (*taps, *biases, A_log, dt_bias, norm_weight), settings)


def _joined(weights: list[Tensor]) -> Tensor:
    return weights[0] if len(weights) == 1 else torch.cat(weights)
