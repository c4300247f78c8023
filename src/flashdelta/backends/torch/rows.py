"""Each row's tokens and slots. Null rows are masked, never branched on."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...spec.drafts import DraftMode
from ...spec.faults import Fault
from ...spec.journal import DRAFTS
from ...spec.operands import Operands
from ...spec.problem import Problem


class Rows(NamedTuple):
    """One entry a row. Every slot lies inside the pool, and a null row has no tokens."""

    number: Tensor
    start: Tensor
    length: Tensor
    read_slot: Tensor
    write_slot: Tensor
    loads: Tensor
    stores: Tensor
    is_empty: Tensor  # by its offsets
    stays: Tensor  # it is empty and names one slot, which as padding it may share
    faults: Tensor  # the bits of those that make it null, unless it is padding

    @classmethod
    def of(cls, x: Operands, problem: Problem) -> Self:
        options, number = problem.options, torch.arange(problem.rows, device=x.target.device)
        first_live, size = int(options.null_zero), len(x.target)
        start, length, has_tokens = _spans(x, problem, number)
        is_empty = (length == 0) & (x.cu_seqlens is not None)
        resumes = torch.ones_like(is_empty) if x.has_state is None else x.has_state
        bad = {Fault.OFFSETS: ~has_tokens}
        if options.phase == "verify":
            bad[Fault.TOO_LONG], bad[Fault.PARENTS] = length > problem.longest_row, _has_bad_parents(x, length)
        read = home = write = number if x.slots is None else x.slots.long()
        if problem.table_width:
            column = _accepted(x, number, 1) - 1
            bad[Fault.ACCEPTED] = (column < 0) | (column >= problem.table_width)
            read, first = read[number, column * ~bad[Fault.ACCEPTED]], read[:, 0]
            # To a verify the first slot is otherwise just one snapshot's, which may be skipped.
            home = first if problem.drafts is DraftMode.ROLLING else read
            write = home if options.phase == "verify" else first
        bad[Fault.SLOT] = (read >= size) | (home >= size)
        if x.write_slots is None:
            bad[Fault.SLOT] |= write >= size
        else:
            write = x.write_slots.long()
            bad[Fault.WRITE_SLOT] = write >= size
        is_padding = (read < first_live) | (home < first_live)
        stays = is_empty & (read == write) & (home == write) & options.pooled
        if x.cu_seqlens is not None and (x.has_cursors() or x.has_state is not None):
            is_padding = is_padding | stays & _gives_way(number, torch.stack((read, write)), stays, is_padding, size)
        if x.is_draft is not None:
            is_padding = is_padding | step_rows(x, problem)
        if x.marks is not None:
            drafts = x.marks[read.clamp(0, size - 1), 0, DRAFTS] * resumes
            if x.accepted is not None:
                bad[Fault.ACCEPTED] = (drafts > 0) & ((x.accepted < 0) | (x.accepted > drafts))
            elif options.phase != "commit":  # which leaves them pending
                is_padding |= (drafts > 0) & (length == 0)
                bad[Fault.PENDING_DRAFTS] = drafts > 0
        rings, places, capacity, _ = problem.records
        for given, end in ((x.record_rows, rings), (x.record_starts, places), (x.record_counts, capacity + 1)):
            if given is not None:
                bad[Fault.CURSOR] = (given < 0) | (given >= end) | bad.get(Fault.CURSOR, False)
        faults = torch.zeros_like(number)
        for fault, rows in reversed(bad.items()):  # a later fault may only follow from an earlier one
            faults.masked_fill_(rows, fault.value)
        live = (faults == 0) & ~is_padding
        if options.pooled:
            is_idle = stays & resumes & (not x.has_cursors())
            has_slot, stores = live, live & (write >= first_live) & ~is_idle
        else:
            has_slot = stores = torch.ones_like(live)
        loads, faults = has_slot & resumes, faults * ~(is_padding | is_empty)
        spans = number, start * live, length * live
        return cls(*spans, read * loads, write * stores, loads, stores, is_empty, stays, faults)

    def take(self, which: slice | Tensor) -> Self:
        return type(self)(*(column[which] for column in self))

    def accepted(self, x: Operands, default: int) -> Tensor:
        return _accepted(x, self.number, default)


def draft_rows(x: Operands) -> Tensor:
    """The rows of a prefill that run as a verify. An empty one never does."""
    assert x.is_draft is not None
    return x.is_draft & (x.q.numel() > 0 if x.cu_seqlens is None else x.cu_seqlens.diff() != 0)


def deferred_rows(x: Operands, problem: Problem) -> Tensor:
    """The rows of a prefill that run as a decode over its journal. `gpu/routes.py` hands over the same ones."""
    assert x.is_draft is not None and problem.defers_decodes
    is_deferred = ~x.is_draft & (problem.row_tokens == 1 if x.cu_seqlens is None else x.cu_seqlens.diff() == 1)
    return is_deferred if x.snapshot_positions is None else is_deferred & (x.snapshot_positions != 1).all(1)


def step_rows(x: Operands, problem: Problem) -> Tensor:
    """The rows of a mixed batch that do not run as prompts."""
    return draft_rows(x) | deferred_rows(x, problem) if problem.defers_decodes else draft_rows(x)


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


def _gives_way(number: Tensor, slots: Tensor, stays: Tensor, is_padding: Tensor, size: int) -> Tensor:
    """Whether a real row, or an earlier empty one, names the first of each row's two slots."""
    places = torch.where(is_padding | (slots < 0), size, slots.clamp_max(size))
    ranks = torch.where(stays, number, -1).repeat(2)
    first = number.new_full((size + 1,), len(number)).scatter_reduce_(0, places.flatten(), ranks, "amin")
    return first[places[0]] < number


def _has_bad_parents(x: Operands, length: Tensor) -> Tensor:
    if x.parents is None:
        return torch.zeros_like(length, dtype=torch.bool)
    token = torch.arange(x.parents.size(1), device=length.device)
    return ((token > 0) & (token < length[:, None]) & ((x.parents < -1) | (x.parents >= token))).any(1)
