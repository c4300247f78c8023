"""`bind`: a call whose pool, weights and options are fixed once, so that it takes less host time."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.compiler import is_compiling

from ..api import Result, decode, prefill, verify
from ..runtime.arguments import Fixed, fix, gather
from ..runtime.controls import Controls, read_controls
from ..runtime.execute import execute
from ..runtime.torch_ops import run
from ..spec.faults import Fault
from ..spec.fusions import Fusions, GatedNorm, ShortConv
from ..spec.gates import Gates
from ..spec.journal import Journal
from ..spec.operands import BOUND, PUBLIC_NAMES
from ..spec.pool import Layout, StatePool
from ..spec.problem import Phase
from ..spec.records import Records
from ..spec.snapshots import Checkpoints, Snapshots

_Returned = TypeVar("_Returned", covariant=True)


class BoundCall(Generic[_Returned]):
    """What `bind` returns. It takes the tokens and indices of the call that was bound, and returns what that does."""

    def __init__(self, fixed: Fixed, controls: Controls, state: object) -> None:
        self._fixed, self._controls = fixed, controls
        self._state = state  # calls on a journal's pool find that journal only while it lives

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        w: Tensor | None = None,
        *,
        gate: Tensor | None = None,
        out: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        slots: Tensor | None = None,
        write_slots: Tensor | None = None,
        has_state: Tensor | None = None,
        accepted: Tensor | None = None,
        parents: Tensor | None = None,
        is_draft: Tensor | None = None,
        flush: Tensor | None = None,
        checkpoints: Checkpoints | None = None,
        snapshots: Snapshots | None = None,
        records: Records | None = None,
        workspace: Tensor | None = None,
    ) -> _Returned:
        """`gate` is the gate of the bound `norm`. Every other argument means what it does in a plain call."""
        fixed, controls = self._fixed, self._controls
        phase = fixed.options.phase
        if phase == "verify":
            if not (write_slots is is_draft is checkpoints is None):
                _refuse(phase, write_slots=write_slots, is_draft=is_draft, checkpoints=checkpoints)
        elif snapshots is not None or (phase == "decode" and not (parents is is_draft is checkpoints is None)):
            _refuse(phase, snapshots=snapshots, parents=parents, is_draft=is_draft, checkpoints=checkpoints)
        elif phase == "prefill":
            _refuse(phase, records=records)

        x, options = gather(
            fixed, (q, k, v, g, beta, w), gate, out,
            cu_seqlens, slots, write_slots, has_state, accepted, parents, is_draft,
            workspace, checkpoints, snapshots, records, flush,
        )  # fmt: skip
        x = run(x, options, controls.backend, controls.check) if is_compiling() else execute(x, options, controls)

        returned: Any = x.out
        if phase != "verify":
            returned = tuple.__new__(Result, (x.out, None if fixed.has_journal else x.target))
        return returned


def bind(
    call: Callable[..., _Returned],
    *,
    state: Journal | StatePool | Tensor | None = None,
    gates: Gates | None = None,
    layout: Layout | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    conv: ShortConv | None = None,
    norm: GatedNorm | None = None,
    fusions: Fusions | None = None,
    allow_tf32: bool = False,
    batch_invariant: bool = False,
    backend: str = "auto",
    check: bool = False,
    tolerate: Fault | None = None,
) -> BoundCall[_Returned]:
    """Fix the arguments of `prefill`, `decode` or `verify` that stay the same from call to call.

        step = bind(decode, state=pool, gates=gates, conv=conv, norm=GatedNorm(weight))
        out, _ = step(q, k, v, g, beta, gate=z, slots=slots)

    The result takes tokens and indices of any shape that a plain call takes, and checks them as that does. It sees
    updates in place to the tensors that are bound, and follows them through `Module.to`. The `FLASHDELTA_` variables
    are read now.

    Args:
        norm: Without its gate, which comes with each call.
    """
    if call not in (prefill, decode, verify):
        raise TypeError(f"call must be flashdelta.prefill, decode or verify, got {call!r}")
    phase: Phase = "prefill" if call is prefill else "decode" if call is decode else "verify"
    if phase != "prefill":
        _refuse(phase, allow_tf32=allow_tf32 or None, batch_invariant=batch_invariant or None)
    if isinstance(norm, GatedNorm) and norm.gate is not None:
        raise ValueError("norm.gate changes with the tokens: bind GatedNorm(weight), and pass gate= to each call")
    fixed = fix(
        phase,
        state,
        gates=gates,
        layout=layout,
        scale=scale,
        l2norm=l2norm,
        conv=conv,
        norm=norm,
        fusions=fusions,
        allow_tf32=allow_tf32,
        batch_invariant=batch_invariant,
        tolerate=tolerate,
    )
    for name, tensor in zip(BOUND, fixed.tensors, strict=True):
        if not (tensor is None or isinstance(tensor, Tensor)):
            raise TypeError(f"{PUBLIC_NAMES[name]} must be a torch.Tensor, got {type(tensor).__name__}")
    return BoundCall(fixed, read_controls(backend, check), state)


def _refuse(phase: Phase, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise TypeError(f"{name} is not an argument of {phase}")
