"""Finds each row's bad values without reading any back from the device. `validation/audit.py` has the same rules."""

import functools
import operator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...spec.faults import Fault
from ...spec.operands import Operands
from ...spec.problem import Problem
from .checkpoints import positions_of
from .mixed import prompts_of, steps_of
from .rows import Rows


class _Uses(NamedTuple):
    """The slots that rows name. Those of another pool are numbered after the call's own."""

    rows: Rows
    reads: Tensor  # whether a row reads its slot
    written: Tensor  # [rows, columns]: its target, and then where it saves states
    writes: Tensor  # whether it writes each of these
    may_replace: Tensor  # and whether that may be the slot that it reads
    is_outside: Tensor  # it saves a state past the end of its pool

    @classmethod
    def of(cls, x: Operands, problem: Problem) -> Self:
        rows, is_verify = Rows.of(x, problem), problem.options.stores_before_tokens
        saved, is_due = saved_slots(x, problem, rows)
        saves = is_due & (saved < (0 if x.snapshots is None else len(x.snapshots)))
        stores = rows.stores & ~rows.stays & (not is_verify or x.has_cursors())
        reads = rows.loads & (~rows.is_empty | stores)  # an empty row that stores nothing may read anything
        is_apart = x.snapshots is not None and not (problem.table_width if is_verify else x.saves_to_own_pool())
        if x.record_keys is not None and x.marks is None:  # a row's ring counts as a saved state
            saved = (rows.write_slot if x.record_rows is None else x.record_rows.long())[:, None]
            is_due = saves = (rows.length > 0)[:, None]
            is_apart = True
        written = torch.cat((rows.write_slot[:, None], saved * saves + len(x.target) * is_apart), dim=1)
        writes = torch.cat((stores[:, None], saves), dim=1)
        may_replace = written == rows.read_slot[:, None]
        may_replace[:, 1:] &= is_verify  # a checkpoint must not replace the state that its row starts from
        return cls(rows, reads, written, writes, may_replace, (is_due & ~saves).any(1))


def find_faults(x: Operands, problem: Problem) -> Tensor:
    """For each row, the bits of those that are not tolerated."""
    if x.is_draft is None:
        parts = [_Uses.of(x, problem)]
    else:
        parts = [_Uses.of(prompts_of(x), problem), *(_Uses.of(*step) for step in steps_of(x, problem))]
    faults = _shares_a_slot(
        parts, len(x.target) + problem.records.rings + (0 if x.snapshots is None else len(x.snapshots))
    )
    faults = faults * Fault.SHARED_SLOT.value
    for uses in parts:
        faults |= uses.rows.faults | uses.is_outside * Fault.SAVED_SLOT.value
        if x.A_log is None and problem.options.lower_bound is None and problem.tokens:
            faults |= _grows(x, problem, uses.rows) * Fault.POSITIVE_DECAY.value
    return faults & ~problem.options.tolerated


def saved_slots(x: Operands, problem: Problem, rows: Rows) -> tuple[Tensor, Tensor]:
    """`[rows, columns]`: where states from inside each row go, and whether the row has one for a place not null."""
    if x.snapshot_slots is None:
        return rows.number[:, None], torch.zeros_like(rows.loads)[:, None]
    slots = x.snapshot_slots.long().reshape(problem.rows, -1)
    positions = positions_of(x, problem, rows, slots.size(1))
    is_due = (positions > 0) & (positions <= rows.length[:, None])
    return slots, is_due & (slots >= int(problem.options.snapshot_null_zero))


def _grows(x: Operands, problem: Problem, rows: Rows) -> Tensor:
    grown = (x.g > 0).reshape(problem.tokens, -1).any(1).cumsum(0)
    grown = torch.cat((grown.new_zeros(1), grown))
    return grown[rows.start + rows.length] > grown[rows.start]


def _shares_a_slot(parts: list[_Uses], slot_count: int) -> Tensor:
    """Whether each row writes a slot that is written twice, or reads one that it may not."""
    is_empty, found = parts[0].rows.is_empty, []
    # Two empty rows never clash, so a pass counts either the writes of real rows, or all writes against real rows.
    for counted, checked in ((~is_empty, is_empty), (torch.ones_like(is_empty), ~is_empty)):
        counts = is_empty.new_zeros(slot_count + 1, dtype=torch.int64)
        for uses in parts:
            counts.index_add_(0, uses.written.flatten(), (uses.writes & counted[:, None]).flatten().long())
        for uses in parts:
            own = uses.writes & counted[:, None]
            clashes = (uses.writes & (counts[uses.written] > own)).any(1)
            is_overwritten = counts[uses.rows.read_slot] > (uses.may_replace & own).sum(1)
            found.append(checked & (clashes | uses.reads & is_overwritten))
    return functools.reduce(operator.or_, found)
