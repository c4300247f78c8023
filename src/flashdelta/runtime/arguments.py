"""Sorts a public call's arguments into the tensors and options that every later stage works with."""

from typing import Any, TypeVar

from torch import Tensor

from ..spec.faults import Fault
from ..spec.fusions import DEFAULT_FUSIONS, Fusions, GatedNorm, ShortConv
from ..spec.gates import ACTIVATED, Gates
from ..spec.journal import Journal, pool_of
from ..spec.operands import Operands
from ..spec.pool import Layout, StatePool
from ..spec.problem import Options, Phase, replace
from ..spec.snapshots import Checkpoints, Snapshots

Call = tuple[Operands, Options]
_T = TypeVar("_T")
_FUSED = Fusions(conv=True)


def gather(
    phase: Phase,
    tensors: tuple[Any, ...],
    indices: tuple[Any, ...],
    gates: Gates | None,
    state: Journal | StatePool | Tensor | None,
    layout: Layout | None,
    scale: float | None,
    l2norm: bool,
    tolerate: Fault | None = None,
    workspace: Tensor | None = None,
) -> Call:
    """The part that every call has. `tensors` run from `q` to `out`, and `indices` from `cu_seqlens` on."""
    gates = ACTIVATED if gates is None else _expect("gates", gates, Gates)
    pool = state.pool if isinstance(state, Journal) else state
    states: tuple[Tensor | None, Tensor | None]
    if isinstance(pool, StatePool):
        if layout not in (None, pool.layout):
            raise ValueError(f"layout is {layout!r}, but the pool's layout is {pool.layout!r}")
        states, storage = (pool.tensor, pool.tensor), (pool.layout, True, pool.null_zero)
    else:
        states, storage = (pool, None), (layout or "vk", False, False)
    fields: tuple[Any, ...] = (*tensors, *states, gates.A_log, gates.dt_bias, *indices)
    x = Operands(*fields)
    if workspace is not None:
        x = replace(x, workspace=workspace)
    if phase != "prefill" and isinstance(pool, StatePool) and pool.rounding_seed is not None:
        x = replace(x, rounding_seed=pool.rounding_seed)
    if isinstance(state, Journal):
        x = replace(x, records=state.records, marks=state.marks, journal_inputs=state.inputs)
    activations = l2norm, gates.lower_bound, gates.raw_beta, gates.allow_neg_eigval
    return x, Options(phase, scale, *activations, *storage, tolerated_bits(tolerate))


def tolerated_bits(tolerate: Fault | None) -> int:
    return 0 if tolerate is None else _expect("tolerate", tolerate, Fault).value


def gather_commit(journal: Journal, slots: Tensor, accepted: Tensor | None, tolerated: int) -> Call:
    """A commit is a verify of no tokens."""
    inputs, conv = journal.no_tokens(len(slots))
    indices = None, slots, None, None, accepted
    x, options = gather("verify", (*inputs, None, None), indices, None, journal, None, None, True)
    return add_layer((x, replace(options, tolerated=tolerated)), journal, conv, None, _FUSED)


def add_commit(call: Call, journal: Journal) -> Call:
    """Have a prefill commit the slots that it uses first."""
    x, options = call
    x = replace(x, history=journal.pool.history, rounding_seed=journal.pool.rounding_seed)
    x = replace(x, records=journal.records, marks=journal.marks, journal_inputs=journal.inputs)
    return x, replace(options, commit_rule=journal.rule)


def add_layer(
    call: Call, state: object, conv: ShortConv | None, norm: GatedNorm | None, fusions: Fusions | None
) -> Call:
    x, options = call
    fusions = _switches(fusions)
    if conv is not None:
        conv, pool = _expect("conv", conv, ShortConv), pool_of(state)
        history, rolling = (None, False) if pool is None else (pool.history, pool.rolling)
        x = replace(x, conv_weight=_expect("conv.weight", conv.weight, Tensor), conv_bias=conv.bias, history=history)
        options = replace(options, rolling=rolling, fuse_conv=fusions.is_on("conv"))
    if norm is not None:
        norm = _expect("norm", norm, GatedNorm)
        weight, gate = _expect("norm.weight", norm.weight, Tensor), _expect("norm.gate", norm.gate, Tensor)
        x = replace(x, norm_weight=weight, norm_gate=gate)
        silu = norm.activation == "silu"
        options = replace(options, norm_eps=float(norm.eps), norm_silu=silu, fuse_norm=fusions.is_on("norm"))
    return x, options


def add_checkpoints(call: Call, state: object, checkpoints: Checkpoints) -> Call:
    x, options = call
    checkpoints = _expect("checkpoints", checkpoints, Checkpoints)
    pool = pool_of(state) if checkpoints.pool is None else checkpoints.pool
    if pool is None:
        raise ValueError("checkpoints need a pool: their own, or a StatePool as state")
    if pool.layout != options.layout:
        raise ValueError(f"checkpoints.pool has layout {pool.layout!r}, but the state's is {options.layout!r}")
    x = replace(
        x,
        snapshots=pool.tensor,
        snapshot_history=None if x.conv_weight is None else pool.history,
        snapshot_slots=_expect("checkpoints.slots", checkpoints.slots, Tensor),
        snapshot_positions=checkpoints.positions,
    )
    return x, replace(options, snapshot_every=checkpoints.every, snapshot_null_zero=pool.null_zero)


def add_snapshots(call: Call, snapshots: Snapshots | None, fusions: Fusions | None) -> Call:
    """Say where a verify's per-token states go: to a side buffer, to the slots of a table, or nowhere."""
    x, options = call
    has_table = isinstance(x.slots, Tensor) and x.slots.ndim == 2
    if snapshots is not None:
        snapshots = _expect("snapshots", snapshots, Snapshots)
        if has_table or x.records is not None:
            raise ValueError("snapshots cannot be combined with a slot table or a journal")
        states = _expect("snapshots.states", snapshots.states, Tensor)
        history = None if x.conv_weight is None else snapshots.history
        x = replace(x, snapshots=states, snapshot_history=history, snapshot_slots=snapshots.rows)
        options = replace(options, newest_first=snapshots.newest_first)
    elif has_table:
        history = None if options.rolling else x.history
        x = replace(x, snapshots=x.target, snapshot_history=history, snapshot_slots=x.slots)
        options = replace(options, snapshot_null_zero=options.null_zero)
    else:
        return call
    return x, replace(options, fuse_snapshots=_switches(fusions).is_on("snapshots"))


def _switches(fusions: Fusions | None) -> Fusions:
    return DEFAULT_FUSIONS if fusions is None else _expect("fusions", fusions, Fusions)


def _expect(name: str, value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        package = kind.__module__.partition(".")[0]
        raise TypeError(f"{name} must be a {package}.{kind.__name__}, got {type(value).__name__}")
    return value
