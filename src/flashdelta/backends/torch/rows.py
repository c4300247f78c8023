"""Each row's tokens and slots. Null rows are masked, never branched on."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...call import Operands, Problem
from .stores import names_a_slot


class Rows(NamedTuple):
    """One entry a row. Every slot lies inside the pool, and a null row has no tokens."""

    number: Tensor
    start: Tensor
    length: Tensor
    read_slot: Tensor
    write_slot: Tensor
    loads: Tensor
    stores: Tensor

    @classmethod
    def of(cls, x: Operands, problem: Problem) -> Self:
        options, number = problem.options, torch.arange(problem.rows, device=x.q.device)
        start, length, live = _spans(x, problem, number)
        if options.phase == "verify":
            live = live & (length <= problem.longest_row) & _parents_come_first(x, length)
        read = write = number if x.slots is None else x.slots.long()
        if problem.table_width:
            read, write, can_resume = _resolve_table(x, problem, read, number)
            live = live & can_resume
        if x.write_slots is not None:
            write = x.write_slots.long()
        if options.pooled:
            live = live & names_a_slot(read, x.target, options.null_zero) & (write < len(x.target))
            if x.marks is not None and x.accepted is not None:
                live = live & _accepts_pending_drafts(x, x.marks[read * live, 0, 0], x.accepted)
            has_slot, stores = live, live & (write >= int(options.null_zero))
        else:
            has_slot = stores = torch.ones_like(live)
        loads = has_slot if x.has_state is None else has_slot & x.has_state
        return cls(number, start * live, length * live, read * loads, write * stores, loads, stores)

    def take(self, which: slice | Tensor) -> Self:
        return type(self)(*(column[which] for column in self))

    def accepted(self, x: Operands, default: int) -> Tensor:
        return _accepted(x, self.number, default)


def slots_in_use(x: Operands, problem: Problem) -> Tensor:
    """The slots of its pool that a prefill reads or writes, once each, among -1s. Rows may fork from one slot."""
    rows = Rows.of(x._replace(has_state=None), problem)
    named = [torch.where(rows.loads, rows.read_slot, -1), torch.where(rows.stores, rows.write_slot, -1)]
    if x.snapshots is not None and x.snapshot_slots is not None and x.snapshots.data_ptr() == x.target.data_ptr():
        every, positions = problem.options.snapshot_every, x.snapshot_positions
        if positions is None:
            positions = every * torch.arange(1, problem.snapshots + 1, device=x.q.device)
        is_saved = (positions > 0) & (positions % every == 0) & (positions <= rows.length[:, None])
        named.append(torch.where(is_saved, x.snapshot_slots, -1).flatten())
    slots = torch.cat(named).sort().values
    return torch.cat([slots[:1], slots[1:].masked_fill(slots[1:] == slots[:-1], -1)])


def _accepted(x: Operands, number: Tensor, default: int) -> Tensor:
    return torch.full_like(number, default) if x.accepted is None else x.accepted[number].long()


def _spans(x: Operands, problem: Problem, number: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's start and length, and whether they are in range and clear of every earlier row."""
    if x.cu_seqlens is None:
        length = torch.full_like(number, problem.row_tokens or 0)
        return number * length, length, torch.ones_like(number, dtype=torch.bool)
    offsets = x.cu_seqlens.long()
    start, end = offsets[:-1], offsets[1:]
    in_range = (start >= 0) & (start <= end) & (end <= problem.tokens)
    claimed = torch.cat((end.new_zeros(1), (end * in_range)[:-1])).cummax(0).values
    return start, end - start, in_range & (start >= claimed)


def _parents_come_first(x: Operands, length: Tensor) -> Tensor | bool:
    if x.parents is None:
        return True
    token = torch.arange(x.parents.size(1), device=length.device)
    is_unused = (token == 0) | (token >= length[:, None])
    return (is_unused | ((x.parents >= -1) & (x.parents < token))).all(1)


def _resolve_table(x: Operands, problem: Problem, table: Tensor, number: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slot that each row resumes from, the one that it ends in, and whether it can resume."""
    options, column = problem.options, _accepted(x, number, 1) - 1
    can_resume = (column >= 0) & (column < problem.table_width)
    read, first = table[number, column * can_resume], table[:, 0]
    if options.rolling:
        can_resume &= names_a_slot(first, x.target, options.null_zero)
    # To a verify the first slot is otherwise just one snapshot's, which may be skipped.
    return read, first if options.phase == "decode" or options.rolling else read, can_resume


def _accepts_pending_drafts(x: Operands, pending: Tensor, accepted: Tensor) -> Tensor:
    has_drafts = pending < 0 if x.has_state is None else (pending < 0) & x.has_state
    return ~has_drafts | ((accepted >= 0) & (accepted <= -pending))
