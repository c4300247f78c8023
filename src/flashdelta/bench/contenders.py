"""What the benchmark asks of a contender, and flashdelta as one."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..api import decode, prefill
from ..pool import StatePool
from .inputs import Inputs

# A prefill takes no argument and returns the output and the final states.
# A decode step takes its slots and returns the output and the pool.
Call = Callable[..., tuple[Tensor, Tensor]]


class Unsupported(Exception):
    """A contender does not offer this case. That is not a failure."""


@dataclass(frozen=True)
class Contender:
    """One column of the results. `prefill` and `decode` do all set-up that is not timed, and return the call."""

    name: str
    prefill: Callable[[Inputs], Call] | None = None
    decode: Callable[[Inputs], Call] | None = None
    ours: bool = False

    def prepare(self, x: Inputs) -> Call:
        phase, prepare = ("decode", self.decode) if x.case.kind == "decode" else ("prefill", self.prefill)
        if prepare is None:
            raise Unsupported(f"it has no {phase} call")
        return prepare(x)


def flashdelta(backend: str = "auto", batch_invariant: bool = False) -> Contender:
    """The native API on one back end."""

    def prepare_prefill(x: Inputs) -> Call:
        inputs, gates, offsets = x.batched, x.gates, x.offsets() if x.case.packed else None
        return lambda: prefill(
            *inputs, gates=gates, state=x.state, cu_seqlens=offsets, batch_invariant=batch_invariant, backend=backend
        )

    def prepare_decode(x: Inputs) -> Call:
        inputs, gates, pool, out = x.activations, x.gates, StatePool(x.state), x.v.new_empty(x.v.shape)
        return lambda slots: decode(*inputs, gates=gates, state=pool, slots=slots, out=out, backend=backend)

    name = "flashdelta" if backend == "auto" else f"flashdelta:{backend}"
    if batch_invariant:
        return Contender(f"{name}+invariant", prepare_prefill, ours=True)
    return Contender(name, prepare_prefill, prepare_decode, ours=True)
