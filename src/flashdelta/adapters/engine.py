"""A layer's convolution, recurrence and norm as an engine's plugin calls them, over some of a batch's tokens."""

from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..api import prefill
from ..binding import BoundCall, bind
from ..spec.faults import Fault
from ..spec.fusions import GatedNorm, ShortConv
from ..spec.gates import Gates
from ..spec.pool import StatePool
from .packed import split_qkv


class Tokens(NamedTuple):
    """A layer's raw inputs and its output, each with one row a token."""

    mixed_qkv: Tensor
    g: Tensor
    beta: Tensor
    output_gate: Tensor | None  # None where the engine applies the norm itself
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


@dataclass(frozen=True, slots=True)
class Core:
    """A layer's weights and cache, and the calls that are bound to them. `norm` has no gate."""

    pool: StatePool
    conv: ShortConv
    gates: Gates
    norm: GatedNorm | None
    _: KW_ONLY
    batch_invariant: bool = False
    tolerate: Fault | None = None
    _bound: dict[Hashable, BoundCall[Any]] = field(default_factory=dict, init=False)

    def run(self, call: Callable[..., Any], x: Tokens, *, convolve: bool = True, **rows: Any) -> None:
        """Make a `prefill`, `decode` or `verify`. Tokens outside its rows output zeros."""
        conv, norm = self.conv if convolve else None, None if x.output_gate is None else self.norm
        if (bound := self._bound.get(use := (call, conv, norm))) is None:
            bound = self._bound[use] = bind(
                call,
                state=self.pool,
                gates=self.gates,
                conv=conv,
                norm=norm,
                batch_invariant=self.batch_invariant and call is prefill,
                tolerate=self.tolerate,
            )
        bound(*split_qkv(x.mixed_qkv, self.pool.tensor), x.g, x.beta, gate=x.output_gate, out=x.out, **rows)
