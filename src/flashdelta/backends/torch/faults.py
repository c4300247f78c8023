"""Finds each row's bad values without reading any back from the device. `validation/audit.py` has the same rules."""

import torch
from torch import Tensor

from ...spec.faults import Fault
from ...spec.operands import Operands
from ...spec.problem import Problem
from .rows import Rows


def find_faults(x: Operands, problem: Problem) -> Tensor:
    """For each row, the bits of those that are not tolerated."""
    rows = Rows.of(x, problem)
    saved, is_due = saved_slots(x, problem, rows)
    size = 0 if x.snapshots is None else len(x.snapshots)
    faults = rows.faults | (is_due & (saved >= size)).any(1) * Fault.SAVED_SLOT.value
    faults |= _shares_a_slot(x, problem, rows, saved, is_due & (saved < size)) * Fault.SHARED_SLOT.value
    if x.A_log is None and problem.options.lower_bound is None and problem.tokens:
        grown = (x.g > 0).reshape(problem.tokens, -1).any(1).cumsum(0)
        grown = torch.cat((grown.new_zeros(1), grown))
        faults |= (grown[rows.start + rows.length] > grown[rows.start]) * Fault.POSITIVE_DECAY.value
    return faults & ~problem.options.tolerated


def saved_slots(x: Operands, problem: Problem, rows: Rows) -> tuple[Tensor, Tensor]:
    """`[rows, columns]`: where states from inside each row go, and whether the row has one for a place not null."""
    if x.snapshot_slots is None:
        return rows.number[:, None], torch.zeros_like(rows.loads)[:, None]
    slots = x.snapshot_slots.long().reshape(problem.rows, -1)
    every = problem.options.snapshot_every or 1
    positions = x.snapshot_positions
    if positions is None:
        positions = every * torch.arange(1, slots.size(1) + 1, device=slots.device)
    is_due = (positions > 0) & (positions % every == 0) & (positions <= rows.length[:, None])
    return slots, is_due & (slots >= int(problem.options.snapshot_null_zero))


def _shares_a_slot(x: Operands, problem: Problem, rows: Rows, saved: Tensor, saves: Tensor) -> Tensor:
    """Whether each row writes a slot that is written twice, or reads one that it may not."""
    size, is_verify = len(x.target), problem.options.stores_before_tokens
    stores = rows.stores & ~rows.stays & (not is_verify or x.marks is not None)
    reads = rows.loads & (~rows.is_empty | stores)  # an empty row that stores nothing may read anything
    is_apart = not (problem.table_width if is_verify else x.saves_to_own_pool())
    # Slots of another pool are numbered after the call's own.
    written = torch.cat((rows.write_slot[:, None], saved * saves + size * is_apart), dim=1)
    writes = torch.cat((stores[:, None], saves), dim=1)
    is_own = writes & (written == rows.read_slot[:, None])
    is_own[:, 1:] &= is_verify  # a checkpoint must not replace the state that its row starts from
    shares = torch.zeros_like(stores)
    # Two empty rows never clash, so a pass counts either the writes of real rows, or all writes against real rows.
    for counted, checked in ((~rows.is_empty, rows.is_empty), (torch.ones_like(stores), ~rows.is_empty)):
        mine = writes & counted[:, None]
        counts = written.new_zeros(size + (1 if x.snapshots is None else len(x.snapshots)))
        counts.index_add_(0, written.flatten(), mine.flatten().long())
        clashes = (writes & (counts[written] > mine)).any(1)
        shares |= checked & (clashes | reads & (counts[rows.read_slot] > (is_own & mine).sum(1)))
    return shares
