"""A layer's convolution, recurrence and norm, over some of a batch's tokens."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor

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


class Core(NamedTuple):
    """A layer's weights and cache."""

    pool: StatePool
    conv: ShortConv
    gates: Gates
    norm_weight: Tensor
    norm_eps: float
    norm_activation: Literal["silu", "sigmoid"]
    checkpoint_alignment: int | None

    def run(self, call: Callable[..., Any], x: Tokens, **rows: Any) -> None:
        """Make a `prefill`, `decode` or `verify`. Tokens outside its rows output zeros."""
        norm = None
        if x.output_gate is not None:
            norm = GatedNorm(self.norm_weight, x.output_gate, eps=self.norm_eps, activation=self.norm_activation)
        inputs = *split_qkv(x.mixed_qkv, self.pool.tensor), x.g, x.beta
        call(*inputs, gates=self.gates, conv=self.conv, norm=norm, state=self.pool, out=x.out, **rows)
