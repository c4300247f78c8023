"""What the benchmark asks of a contender, and flashdelta as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ...api import decode, prefill, verify
from ...spec.fusions import Fusions
from ..checking.cases import side_by_side
from .inputs import Inputs

# A prefill takes no argument and returns the output and the final states, or for a layer the pool.
# A step takes its slots and returns the output and the pool.
Call = Callable[..., tuple[Tensor, Tensor]]


class Unsupported(Exception):
    """A contender does not offer this case. That is not a failure."""


@dataclass(frozen=True)
class Contender:
    """One column of the results. Each of its functions does all set-up that is not timed, and returns the call.

    Attributes:
        backend: Our back end, or `None` for a rival.
        settle: Brings the pool up to date after a check, for a rival whose states lag.
        omits_norm: It is timed without a case's gated norm.
        unfused: The fusion that this arm of an A/B test switches off, and `baseline` the name of the other arm.
    """

    name: str
    prefill: Callable[[Inputs], Call] | None = None
    decode: Callable[[Inputs], Call] | None = None
    verify: Callable[[Inputs], Call] | None = None
    layer_prefill: Callable[[Inputs], Call] | None = None
    backend: str | None = None
    settle: Callable[[Inputs], None] | None = None
    omits_norm: bool = False
    unfused: str = ""
    baseline: str = ""

    @property
    def ours(self) -> bool:
        return self.backend is not None

    def prepare(self, x: Inputs) -> Call:
        phase = x.workload.kind if x.workload.is_step else "layer_prefill" if x.workload.layer else "prefill"
        prepare: Callable[[Inputs], Call] | None = getattr(self, phase)
        if prepare is None:
            raise Unsupported(f"it has no {phase.replace('_', ' ')} call")
        if not self.ours and (x.workload.tree or x.workload.staggered or x.workload.layout == "kv"):
            raise Unsupported("it is not run with trees, staggered rows or [K, V] states")
        if self.unfused and not getattr(x.workload, self.unfused):
            raise Unsupported(f"the case has no {self.unfused}")
        return prepare(x)


def flashdelta(backend: str = "auto", *, batch_invariant: bool = False) -> Contender:
    """The native API on one back end."""
    name = "flashdelta" if backend == "auto" else f"flashdelta:{backend}"
    prompt, step = partial(_prefill, backend, batch_invariant), partial(_step, backend, None)
    layer = partial(_layer_prefill, backend, batch_invariant, None)
    if batch_invariant:
        return Contender(f"{name}+invariant", prompt, layer_prefill=layer, backend=backend)
    return Contender(name, prompt, step, step, layer, backend)


def fusion_arms(backend: str, parts: Sequence[str]) -> list[Contender]:
    """A baseline with all these fusions on, whatever the environment says, and an arm with each one off."""
    baseline, fused = flashdelta(backend), dict.fromkeys(parts, True)

    def switched(contender: Contender, switches: dict[str, bool]) -> Contender:
        fusions = Fusions(**switches)
        step, layer = partial(_step, backend, fusions), partial(_layer_prefill, backend, False, fusions)
        return replace(contender, decode=step, verify=step, layer_prefill=layer)

    arms = [Contender(f"{baseline.name}-{p}", backend=backend, unfused=p, baseline=baseline.name) for p in fused]
    return [switched(baseline, fused), *(switched(arm, fused | {arm.unfused: False}) for arm in arms)]


def _prefill(backend: str, batch_invariant: bool, x: Inputs) -> Call:
    offsets = x.offsets() if x.workload.packed else None
    call = partial(prefill, *x.batched, gates=x.gates, state=x.state, cu_seqlens=offsets, backend=backend)
    return partial(call, batch_invariant=batch_invariant)


def _layer_prefill(backend: str, batch_invariant: bool, fusions: Fusions | None, x: Inputs) -> Call:
    inputs, out = [*side_by_side(x.activations[:3]), *x.activations[3:]], x.v.new_empty(x.v.shape)
    slots = pad(x.rotation[0], (0, x.workload.spare_rows))
    call = partial(prefill, *inputs, gates=x.gates, state=x.pool, slots=slots, cu_seqlens=x.offsets(), out=out)
    return partial(call, conv=x.conv, norm=x.norm, fusions=fusions, batch_invariant=batch_invariant, backend=backend)


def _step(backend: str, fusions: Fusions | None, x: Inputs) -> Call:
    """As an engine makes it: on views of one packed projection, and with drafts packed by offsets."""
    inputs, out = [*side_by_side(x.activations[:3]), *x.activations[3:]], x.v.new_empty(x.v.shape)
    options: dict[str, Any] = {"gates": x.gates, "state": x.journal or x.pool, "conv": x.conv, "norm": x.norm}
    options.update(out=out, fusions=fusions, backend=backend)
    if x.workload.kind == "decode":
        return lambda slots: decode(*inputs, slots=slots, **options)
    options.update(cu_seqlens=x.offsets(), accepted=x.accepted(), parents=x.parents())
    return lambda table: (verify(*inputs, slots=table if x.journal is None else table[:, -1], **options), x.state)
