"""Sorts a public call's arguments into the tensors and options that every later stage works with.

It takes two steps, because `bind` does the first just once: `fix` takes what stays the same from call to call, and
`gather` adds the tokens and indices.
"""

from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ..spec.faults import Fault
from ..spec.fusions import DEFAULT_FUSIONS, Fusions, GatedNorm, ShortConv
from ..spec.gates import ACTIVATED, Gates
from ..spec.journal import Journal
from ..spec.operands import JOURNAL, Operands
from ..spec.pool import Layout, StatePool
from ..spec.problem import MAX_DRAFTS, Options, Phase, replace
from ..spec.records import Records
from ..spec.snapshots import Checkpoints, Snapshots

Call = tuple[Operands, Options]
_T = TypeVar("_T")
_NO_JOURNAL = (None,) * len(JOURNAL)


class Fixed(NamedTuple):
    tensors: tuple[Any, ...]  # the operands that `BOUND` names
    options: Options
    fuse_snapshots: bool  # an option only of the calls that turn out to have snapshots
    has_journal: bool


def fix(
    phase: Phase,
    state: Journal | StatePool | Tensor | None,
    *,
    gates: Gates | None = None,
    layout: Layout | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    conv: ShortConv | None = None,
    norm: GatedNorm | None = None,
    fusions: Fusions | None = None,
    allow_tf32: bool = False,
    batch_invariant: bool = False,
    tolerate: Fault | None = None,
) -> Fixed:
    gates = ACTIVATED if gates is None else _expect("gates", gates, Gates)
    fusions = DEFAULT_FUSIONS if fusions is None else _expect("fusions", fusions, Fusions)
    journal, pool = (state, state.pool) if isinstance(state, Journal) else (None, state)
    commit_rule = journal.rule if journal and phase in ("prefill", "commit") else ""

    source, target, history, seed, null_zero, rolling = pool, None, None, None, False, False
    if isinstance(pool, StatePool):
        if layout not in (None, pool.layout):
            raise ValueError(f"layout is {layout!r}, but the pool's layout is {pool.layout!r}")
        source, target, layout, null_zero = pool.tensor, pool.tensor, pool.layout, pool.null_zero
        if conv is not None or commit_rule:
            history, rolling = pool.history, pool.rolling
        if commit_rule or phase != "prefill":
            seed = pool.rounding_seed
    elif phase == "verify":
        raise TypeError(f"state must be a flashdelta.StatePool or Journal, got {type(state).__name__}")

    taps, bias, fuse_conv = None, None, None
    if conv is not None:
        taps, bias = _expect("conv.weight", _expect("conv", conv, ShortConv).weight, Tensor), conv.bias
        fuse_conv = fusions.switch("conv")
    norm_weight, eps, silu, fuse_norm = None, 0.0, False, None
    if norm is not None:
        norm_weight = _expect("norm.weight", _expect("norm", norm, GatedNorm).weight, Tensor)
        eps, silu, fuse_norm = float(norm.eps), norm.activation == "silu", fusions.switch("norm")

    pending = journal.tensors if journal else _NO_JOURNAL
    tensors = source, target, gates.A_log, gates.dt_bias, taps, bias, history, norm_weight, *pending, seed
    options = Options(
        *(phase, scale, l2norm, gates.lower_bound, gates.raw_beta, gates.allow_neg_eigval),
        *(layout or "vk", target is not None, null_zero, rolling, tolerated_bits(tolerate)),
        *(allow_tf32, batch_invariant, eps, silu, fuse_conv, fuse_norm, commit_rule),  # type: ignore[arg-type]
    )
    return Fixed(tensors, options, phase != "verify" or fusions.switch("snapshots") is not False, journal is not None)


def gather(
    fixed: Fixed,
    inputs: tuple[Any, ...],
    gate: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    write_slots: Tensor | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
    parents: Tensor | None = None,
    is_draft: Tensor | None = None,
    workspace: Tensor | None = None,
    checkpoints: Checkpoints | None = None,
    snapshots: Snapshots | None = None,
    records: Records | None = None,
    flush: Tensor | None = None,
) -> Call:
    """`inputs` run from `q` to `w`, and `gate` is the norm's."""
    (
        source, target, A_log, dt_bias, taps, bias, history, norm_weight, keys, updates, decays, marks, recorded, seed,
    ) = fixed.tensors  # fmt: skip
    q, k, v, g, beta, w = inputs
    x = tuple.__new__(Operands, (
        q, k, v, g, beta, w, out, source, target, A_log, dt_bias,
        cu_seqlens, slots, write_slots, has_state, accepted, parents, is_draft,
        taps, bias, history, norm_weight, gate,
        None, None, None, None,
        flush, None, None, None,
        keys, updates, decays, marks, recorded, seed, workspace,
    ))  # fmt: skip
    if records is not None:
        if snapshots is not None:
            raise ValueError("snapshots cannot be combined with records")
        return _with_records(x, fixed.options, _expect("records", records, Records))
    if checkpoints is not None:
        return _with_checkpoints(x, fixed.options, _expect("checkpoints", checkpoints, Checkpoints))
    if fixed.options.phase == "verify":
        return _with_snapshots(x, fixed, snapshots)
    return x, fixed.options


def gather_commit(journal: Journal, slots: Tensor, accepted: Tensor | None, tolerated: int) -> Call:
    return gather(fix("commit", journal, tolerate=Fault(tolerated)), (None,) * 6, slots=slots, accepted=accepted)


def tolerated_bits(tolerate: Fault | None) -> int:
    return 0 if tolerate is None else _expect("tolerate", tolerate, Fault).value


def _with_checkpoints(x: Operands, options: Options, checkpoints: Checkpoints) -> Call:
    if (pool := checkpoints.pool) is None:
        if not options.pooled:
            raise ValueError("checkpoints need a pool: their own, or a StatePool as state")
        states, history, null_zero = x.target, x.history, options.null_zero
    elif pool.layout != options.layout:
        raise ValueError(f"checkpoints.pool has layout {pool.layout!r}, but the state's is {options.layout!r}")
    else:
        states, history, null_zero = pool.tensor, pool.history, pool.null_zero
    x = replace(
        x,
        snapshots=states,
        snapshot_history=None if x.conv_weight is None else history,
        snapshot_slots=_expect("checkpoints.slots", checkpoints.slots, Tensor),
        snapshot_positions=checkpoints.positions,
    )
    every = checkpoints.every if checkpoints.positions is None else 0
    return x, replace(options, snapshot_every=every, snapshot_null_zero=null_zero)


def _with_snapshots(x: Operands, fixed: Fixed, snapshots: Snapshots | None) -> Call:
    """Say where a verify's per-token states go: to a side buffer, to the slots of a table, or nowhere."""
    options, has_table = fixed.options, isinstance(x.slots, Tensor) and x.slots.ndim == 2
    if snapshots is not None:
        states = _expect("snapshots.states", _expect("snapshots", snapshots, Snapshots).states, Tensor)
        if has_table or x.marks is not None:
            raise ValueError("snapshots cannot be combined with a slot table or a journal")
        history = None if x.conv_weight is None else snapshots.history
        x = replace(x, snapshots=states, snapshot_history=history, snapshot_slots=snapshots.rows)
        return x, replace(options, newest_first=snapshots.newest_first, fuse_snapshots=fixed.fuse_snapshots)
    if has_table:
        history = None if options.rolling else x.history
        x = replace(x, snapshots=x.target, snapshot_history=history, snapshot_slots=x.slots)
        return x, replace(options, snapshot_null_zero=options.null_zero, fuse_snapshots=fixed.fuse_snapshots)
    return x, options


def _with_records(x: Operands, options: Options, records: Records) -> Call:
    if x.marks is not None or not options.pooled:
        raise ValueError("records need a StatePool as state")
    slots = x.slots
    if isinstance(slots, Tensor) and slots.ndim != 1:
        raise ValueError("slots must be one per sequence with records")
    if options.rolling and all(isinstance(tensor, Tensor) for tensor in (slots, x.history, x.conv_weight)):
        assert slots is not None and x.history is not None and x.conv_weight is not None
        # Kernels find a rolling window through a slot table. Each column of this one is the row's only slot.
        drafts = x.history.size(-1) - x.conv_weight.size(-1) + 2
        slots = slots[:, None].expand(-1, max(1, min(drafts, MAX_DRAFTS)))
    x = replace(
        x,
        slots=slots,
        record_rows=records.rows,
        record_starts=records.starts,
        record_counts=records.counts,
        record_keys=records.keys,
        record_updates=records.updates,
        record_decays=records.decays,
        snapshot_history=None if x.conv_weight is None else records.history,
    )
    return x, replace(options, record_capacity=records.capacity or 0, cumulative=bool(records.cumulative))


def _expect(name: str, value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        package = kind.__module__.partition(".")[0]
        raise TypeError(f"{name} must be a {package}.{kind.__name__}, got {type(value).__name__}")
    return value
