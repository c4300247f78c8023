"""Rows as Python lists. On the host these cost less than any tensor operation, and can be branched on."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...spec.operands import Operands
from ...spec.problem import Problem
from .rows import Rows

NO_SLOT = -1


class HostRows(NamedTuple):
    """`Rows` for a prefill, or a decode without a journal. A row that does not load or store has `NO_SLOT` for it."""

    starts: list[int]
    lengths: list[int]
    reads: list[int]
    writes: list[int]

    @classmethod
    def of(cls, x: Operands, problem: Problem) -> Self:
        """Only `Rows` knows what becomes of bad values, so it takes every call that may have one."""
        if problem.table_width or x.is_draft is not None:
            return cls.listing(Rows.of(x, problem))
        count, size, first_live = problem.rows, x.target.size(0), int(problem.options.null_zero)
        reads = list(range(count)) if x.slots is None else x.slots.tolist()
        writes = reads if x.write_slots is None else x.write_slots.tolist()
        if x.cu_seqlens is None:
            length = problem.row_tokens or 0
            starts, lengths = [row * length for row in range(count)], [length] * count
        else:
            starts = x.cu_seqlens.tolist()
            lengths = [end - start for start, end in itertools.pairwise(starts)]
            if starts.pop() > problem.tokens or starts[0] < 0 or min(lengths) < 0:
                return cls.listing(Rows.of(x, problem))
            if x.has_state is not None and 0 in lengths:  # an empty row may have to give way, not clear its slot
                return cls.listing(Rows.of(x, problem))
        if max(reads) >= size or max(writes) >= size:
            return cls.listing(Rows.of(x, problem))
        rows = cls(starts, lengths, reads, writes.copy())
        resumes = [True] * count if x.has_state is None else x.has_state.tolist()
        may_idle = problem.options.pooled and x.cu_seqlens is not None
        for row, (length, read, write, resume) in enumerate(zip(lengths, reads, rows.writes, resumes, strict=True)):
            if read < first_live:
                starts[row], lengths[row], reads[row], rows.writes[row] = 0, 0, NO_SLOT, NO_SLOT
            elif write < first_live or (may_idle and not length and resume and read == write):
                rows.writes[row] = NO_SLOT
            if not resume:
                reads[row] = NO_SLOT
        return rows

    @classmethod
    def listing(cls, rows: Rows) -> Self:
        reads, writes = rows.read_slot.where(rows.loads, NO_SLOT), rows.write_slot.where(rows.stores, NO_SLOT)
        return cls(rows.start.tolist(), rows.length.tolist(), reads.tolist(), writes.tolist())


def is_run(numbers: Sequence[int]) -> bool:
    """Whether a slice can stand for these slots or rows."""
    first = numbers[0]
    return first >= 0 and numbers == list(range(first, first + len(numbers)))


def as_index(numbers: Sequence[int]) -> slice | Tensor:
    if is_run(numbers):
        return slice(numbers[0], numbers[-1] + 1)
    return torch.tensor(numbers, device="cpu")
