"""Sorts a call's rows into groups that advance side by side on the host. Null rows are in none."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec.operands import Operands
from ...spec.problem import Problem
from . import checkpoints
from .host_rows import NO_SLOT, HostRows, as_index, is_run
from .rows import Rows
from .tokens import STATE_TOKENS

# From this many entries on, a state costs less to step on its own than to gather with others and scatter back.
_LARGE_STATE = 2**16


class Stretch(NamedTuple):
    """Rows of one length that lie back to back."""

    start: int
    rows: int
    length: int


class Group(NamedTuple):
    stretch: Stretch
    members: slice | Tensor  # of the stretch's rows
    reads: list[int]
    writes: list[int]
    block: int  # the rows in each view of the target, or 0 where the states must be copied
    windows: list[tuple[int, int]]  # of tokens
    stops: set[int]  # the ends of windows that may have a checkpoint
    rows: Rows | None  # for checkpoints and slot tables, which are addressed as they are off the host


def groups_of(x: Operands, problem: Problem, *, step: int, window: int) -> Iterator[Group]:
    """`step` and `window` are as in `Schedule`."""
    listed, heads = HostRows.of(x, problem), problem.value_heads
    masked = Rows.of(x, problem) if problem.snapshots or problem.table_width else None
    for first, stretch in _stretches(listed, problem):
        numbers, length = range(first, first + stretch.rows), stretch.length
        live = [row for row in numbers if listed.lengths[row] or listed.writes[row] != NO_SLOT]
        if not live:
            continue
        reads, writes = [listed.reads[row] for row in live], [listed.writes[row] for row in live]
        block = _rows_in_a_view(x, problem, reads, writes, step)
        # A state that is stepped in place takes no scratch.
        size = max(1, window // (heads * (min(max(1, length), STATE_TOKENS) if block and step == 1 else STATE_TOKENS)))
        for part in (slice(index, index + size) for index in range(0, len(live), size)):
            members = live[part]
            rows = None if masked is None else masked.take(as_index(members))
            stops = set() if rows is None else checkpoints.stops(x, problem, rows, length)
            span = max(1, window // (len(members) * heads * step)) * step
            windows = list(itertools.pairwise(sorted({*range(0, length, span), *stops, length})))
            places = as_index([row - first for row in members])
            yield Group(stretch, places, reads[part], writes[part], min(block, len(members)), windows, stops, rows)


def depend_on_values(x: Operands, problem: Problem) -> bool:
    return bool(problem.snapshots) or not (
        x.cu_seqlens is x.slots is x.write_slots is x.has_state is x.is_draft is None
    )


def _stretches(rows: HostRows, problem: Problem) -> Iterator[tuple[int, Stretch]]:
    """Each with the number of its first row."""
    if problem.row_tokens is not None:
        yield 0, Stretch(0, problem.rows, problem.row_tokens)
        return
    # Rows of one length lie back to back exactly when they agree on where row 0 would start.
    spans, first = enumerate(zip(rows.starts, rows.lengths, strict=True)), 0
    for (length, _), alike in itertools.groupby((length, start - row * length) for row, (start, length) in spans):
        count = len(list(alike))
        yield first, Stretch(rows.starts[first], count, length)
        first += count


def _rows_in_a_view(x: Operands, problem: Problem, reads: list[int], writes: list[int], step: int) -> int:
    """The most of these rows whose states one view of the target should hold, or 0 if they are better copied."""
    if x.target.dtype != torch.float32 or problem.snapshots or NO_SLOT in writes:
        return 0
    if reads != writes and any(read not in (write, NO_SLOT) for read, write in zip(reads, writes, strict=True)):
        return 0
    is_large = problem.value_heads * problem.key_dim * problem.value_dim >= _LARGE_STATE
    if len(writes) == 1 or (step == 1 and is_large):  # one at a time, they also stay in cache between passes
        return 1
    slots_adjoin = x.target.stride(0) == problem.value_heads * x.target.stride(1)
    return len(writes) if slots_adjoin and is_run(writes) else 0
