"""Checks of what a call may add to the recurrence: convolution, norm, drafts, snapshots and journal."""

from torch import Tensor

from ...spec.drafts import ALLOWED_ARGUMENTS, DraftMode
from ...spec.fusions import MAX_CONV_WIDTH
from ...spec.operands import Operands
from ...spec.pool import check_matrices, is_stored_by_rows
from ...spec.problem import MAX_DRAFTS, Options, Problem, Rings
from .records import check_records, room_for_drafts
from .shapes import expect_shape


def conv_width(x: Operands) -> int:
    weight = x.conv_weight
    if weight is None:
        return 0
    if weight.ndim < 2 or weight.shape[1:-1] not in ((), (1,)) or not 2 <= weight.size(-1) <= MAX_CONV_WIDTH:
        raise ValueError(f"conv.weight must have shape [C, W], W from 2 to {MAX_CONV_WIDTH}, got {list(weight.shape)}")
    return weight.size(-1)


def table_width(x: Operands, options: Options) -> int:
    if x.slots is None or x.slots.ndim != 2 or (options.phase == "prefill" and x.is_draft is None):
        return 0
    if not 1 <= x.slots.size(1) <= MAX_DRAFTS:
        raise ValueError(f"slots has {x.slots.size(1)} columns; a slot table has from 1 to {MAX_DRAFTS}")
    return x.slots.size(1)


def draft_mode(x: Operands, options: Options) -> DraftMode:
    has_table = table_width(x, options) > 0
    if x.marks is not None:
        if has_table:
            raise ValueError("slots must be one per sequence when state is a journal")
        return DraftMode.JOURNAL
    if has_table:
        return DraftMode.ROLLING if options.rolling else DraftMode.TABLE
    if x.record_keys is not None:
        return DraftMode.RECORDS
    if x.snapshots is not None and options.phase == "verify":
        return DraftMode.NEWEST_FIRST if options.newest_first else DraftMode.SIDE_BUFFER
    return DraftMode.NONE


def snapshot_count(x: Operands, options: Options) -> int:
    if x.snapshots is None:
        return 0
    if options.phase == "prefill" or table_width(x, options):
        name, axes, sized = "checkpoints.slots", "N, M", x.snapshot_slots
    else:
        name, axes, sized = "snapshots.states", f"R, M, HV, {', '.join(options.layout.upper())}", x.snapshots
    assert sized is not None
    if sized.ndim != axes.count(",") + 1 or sized.size(1) == 0:
        raise ValueError(f"{name} must have shape [{axes}] with M at least 1, got {list(sized.shape)}")
    return sized.size(1)


def longest_row(x: Operands, options: Options, records: Rings, tokens: int, row_tokens: int | None) -> int:
    """The most tokens that one row may have. A batch that is known to exceed it is refused."""
    if options.phase != "verify":
        return tokens
    limits = _draft_limits(x, records, 0 if options.newest_first else snapshot_count(x, options))
    for reason, limit in limits.items():
        if row_tokens is not None and row_tokens > limit:
            raise ValueError(f"q has {row_tokens} tokens a row, but {reason} at most {limit}")
    return min(limits.values())


def longest_draft(x: Operands, options: Options, records: Rings) -> int:
    """The most tokens that a prefill's row of drafts may have."""
    return 0 if x.is_draft is None else min(_draft_limits(x, records, table_width(x, options)).values())


def _draft_limits(x: Operands, records: Rings, snapshots: int) -> dict[str, int]:
    limits = {"a verify takes": MAX_DRAFTS}
    if snapshots:
        limits["the snapshots have room for"] = snapshots
    if x.marks is not None:
        limits["the journal has room for"] = room_for_drafts(records)
    elif records.places:
        limits["the records have room, beyond their capacity, for"] = room_for_drafts(records)
        if x.slots is not None and x.slots.ndim == 2:
            limits["the rolling history has room for"] = x.slots.size(1)
    if x.parents is not None:
        if x.parents.ndim != 2 or not 1 <= x.parents.size(1) <= MAX_DRAFTS:
            raise ValueError(f"parents must have shape [N, M], M from 1 to {MAX_DRAFTS}, got {list(x.parents.shape)}")
        limits["parents covers"] = x.parents.size(1)
    return limits


def check_serving(x: Operands, problem: Problem) -> None:
    if x.norm_weight is None:
        if x.norm_gate is not None:
            raise ValueError("gate needs a norm: bind one")
    elif x.norm_gate is None:
        raise TypeError("norm.gate must be a torch.Tensor, got None; a bound call takes it as gate=")
    else:
        expect_shape("norm.weight", x.norm_weight, [problem.value_dim], "one per value channel")
        expect_shape("norm.gate", x.norm_gate, x.v.shape, "the shape of v")
    _check_drafts(x, problem)
    check_records(x, problem)
    if x.snapshots is not None:
        _check_snapshots(x, x.snapshots, problem)
    if x.conv_weight is not None:
        _check_conv(x, x.conv_weight, problem)


def _check_drafts(x: Operands, problem: Problem) -> None:
    if x.is_draft is not None:
        if problem.drafts is DraftMode.NONE:
            raise ValueError("is_draft needs a slot table (slots of shape [N, M]) or a Journal as state")
        if x.write_slots is not None:
            raise ValueError("write_slots cannot be combined with is_draft")
        expect_shape("is_draft", x.is_draft, [problem.rows], "one per sequence")
    elif problem.options.phase == "prefill":
        for name in ("parents", "flush"):
            if getattr(x, name) is not None:
                raise ValueError(f"{name} needs is_draft in a prefill")
    if x.accepted is not None and problem.drafts is DraftMode.NONE:
        table = "" if problem.options.phase == "prefill" else "a slot table (slots of shape [N, M]) or "
        raise ValueError(f"accepted needs {table}a Journal as state")
    for name in ("accepted", "parents", "write_slots"):
        if getattr(x, name) is not None and name not in ALLOWED_ARGUMENTS[problem.drafts]:
            raise ValueError(f"{name} cannot be combined with {problem.drafts.value}")
    if x.accepted is not None:
        expect_shape("accepted", x.accepted, [problem.rows], "one per sequence")
    if x.parents is not None:
        expect_shape("parents", x.parents, [problem.rows, x.parents.size(1)], "one row per sequence")


def _check_snapshots(x: Operands, states: Tensor, problem: Problem) -> None:
    name = "checkpoints.pool" if problem.options.phase == "prefill" else "snapshots.states"
    expect_shape(name, states, problem.state_shape(*states.shape[:-3]), "states like the call's own")
    check_matrices(name, states)
    if is_stored_by_rows(states) != (x.target is None or is_stored_by_rows(x.target)):
        raise ValueError(f"{name} must order each matrix in memory as the state does")
    if problem.options.phase == "prefill":
        for name, table in (("checkpoints.slots", x.snapshot_slots), ("checkpoints.positions", x.snapshot_positions)):
            if table is not None:
                expect_shape(name, table, [problem.rows, problem.snapshots], "one row per sequence")
    elif not problem.table_width:
        if x.snapshot_slots is not None:
            expect_shape("snapshots.rows", x.snapshot_slots, [problem.rows], "one per sequence")
        elif len(states) < problem.rows:
            raise ValueError(f"snapshots.states has {len(states)} rows for {problem.rows} sequences")


def _check_conv(x: Operands, weight: Tensor, problem: Problem) -> None:
    options, channels, window = problem.options, problem.channels, problem.conv_width - 1
    expect_shape("conv.weight", weight, [channels, *weight.shape[1:]], "one row per channel of q, k and v")
    if x.conv_bias is not None:
        expect_shape("conv.bias", x.conv_bias, [channels], "one per channel of q, k and v")
    if x.source is not None:
        entries = window - 1 + problem.table_width if problem.drafts is DraftMode.ROLLING else window
        _check_history("state.history", x.history, [len(x.source), channels], entries)
        if x.marks is not None and x.history is not None:
            expect_shape("state.history", x.history, [len(x.source), channels, window], "exact, for a journal")
    if x.snapshots is not None and (options.phase == "prefill" or not problem.table_width):
        name = "checkpoints.pool.history" if options.phase == "prefill" else "snapshots.history"
        _check_history(name, x.snapshot_history, [*x.snapshots.shape[:-3], channels], window)
    if x.record_keys is not None and x.snapshots is None and x.snapshot_history is not None:
        if options.rolling:
            raise ValueError("records.history cannot be combined with a rolling history")
        _check_history("records.history", x.snapshot_history, [*problem.records[:2], channels], window)


def _check_history(name: str, history: Tensor | None, leading: list[int], entries: int) -> None:
    if history is None or list(history.shape[:-1]) != leading or history.size(-1) < entries:
        found = None if history is None else list(history.shape)
        raise ValueError(f"{name} must have shape {[*leading, entries]} for conv, or a longer last axis; got {found}")
    if any(stride == 0 and size > 1 for stride, size in zip(history.stride(), history.shape, strict=True)):
        raise ValueError(f"{name} must not be an expanded view: its elements would share memory")
