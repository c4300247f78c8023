"""Check mode: read a call's indices back from the device, and name any that would null a row, skip a save or race.

Null slots are how callers pad a batch or decline a save, so they are not faults, and a padding row may hold anything.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..call import Operands, Problem


class _Use(NamedTuple):
    """A slot, and the entry of an argument that names it."""

    slot: int
    argument: str
    row: int
    column: int | None = None

    def __str__(self) -> str:
        return f"{self.argument}[{self.row}{'' if self.column is None else f', {self.column}'}]"


class _Row(NamedTuple):
    """A row that is not null."""

    number: int
    length: int
    reads: list[_Use]
    writes: list[_Use]


class _Slots(NamedTuple):
    """The slots of a pool, or the rows of a side buffer."""

    size: int
    null_zero: bool
    description: str = "pool of {} slots"

    def is_live(self, use: _Use) -> bool:
        if use.slot >= self.size:
            raise ValueError(f"{use} is {use.slot}, outside the {self.description.format(self.size)}")
        return use.slot >= self.null_zero


def audit(x: Operands, problem: Problem) -> None:
    lengths = _lengths(x, problem)
    if not problem.options.pooled:
        rows = [_Row(number, length, [], []) for number, length in enumerate(lengths)]
    else:
        rows = list((_table_rows if problem.table_width else _single_slot_rows)(x, problem, lengths))
    _audit_drafts(x, problem, rows)
    reads, writes = [use for row in rows for use in row.reads], [use for row in rows for use in row.writes]
    _audit_races(reads, writes)
    if x.snapshots is None or problem.table_width:
        return
    if problem.options.phase == "verify":
        buffer, numbers = _Slots(len(x.snapshots), False, "buffer of {} rows"), _listed(x.snapshot_slots, problem)
        uses = [_Use(numbers[row.number], "snapshots.rows", row.number) for row in rows if row.length]
        _audit_races([], [use for use in uses if buffer.is_live(use)])
        return
    saves = list(_checkpoints(x, problem, _Slots(len(x.snapshots), problem.options.snapshot_null_zero), rows))
    _audit_races([], saves)
    taken = {use.slot: use for use in reads + writes} if x.snapshots.data_ptr() == x.target.data_ptr() else {}
    for save in saves:
        if save.slot in taken:
            raise ValueError(f"{save} is {save.slot}, which {taken[save.slot]} names too")


def _listed(tensor: Tensor | None, problem: Problem, default: int | None = None) -> list[Any]:
    """A per-row argument. If it is absent, every row gets `default`, or else its own number."""
    if tensor is not None:
        return tensor.tolist()
    return list(range(problem.rows)) if default is None else [default] * problem.rows


def _lengths(x: Operands, problem: Problem) -> list[int]:
    if x.cu_seqlens is None:
        return [problem.row_tokens or 0] * problem.rows
    offsets = x.cu_seqlens.tolist()
    for index, offset in enumerate(offsets):
        if not 0 <= offset <= problem.tokens:
            raise ValueError(f"cu_seqlens[{index}] is {offset}, outside the {problem.tokens} tokens of q")
        if index and offset < offsets[index - 1]:
            raise ValueError(f"cu_seqlens decreases at index {index}, from {offsets[index - 1]} to {offset}")
    return [end - start for start, end in itertools.pairwise(offsets)]


def _single_slot_rows(x: Operands, problem: Problem, lengths: list[int]) -> Iterator[_Row]:
    pool = _Slots(len(x.target), problem.options.null_zero)
    slots, write_slots = _listed(x.slots, problem), _listed(x.write_slots, problem)
    resumes = _listed(x.has_state, problem, True)
    stores = problem.options.phase != "verify" or x.marks is not None
    for number, length in enumerate(lengths):
        read = _Use(slots[number], "slots", number)
        write = read if x.write_slots is None else _Use(write_slots[number], "write_slots", number)
        if pool.is_live(read):
            yield _Row(number, length, [read] * resumes[number], [write] * (stores and pool.is_live(write)))


def _table_rows(x: Operands, problem: Problem, lengths: list[int]) -> Iterator[_Row]:
    options, width = problem.options, problem.table_width
    pool = _Slots(len(x.target), options.null_zero)
    table, write_slots = _listed(x.slots, problem), _listed(x.write_slots, problem)
    accepted, resumes = _listed(x.accepted, problem, 1), _listed(x.has_state, problem, True)
    for number, length in enumerate(lengths):
        if max(table[number]) < options.null_zero:
            continue
        if not 1 <= accepted[number] <= width:
            raise ValueError(
                f"accepted[{number}] is {accepted[number]}; it must be from 1 to the table's width, {width}"
            )
        columns = [_Use(slot, "slots", number, column) for column, slot in enumerate(table[number])]
        reads = [columns[accepted[number] - 1]]
        if not pool.is_live(reads[0]):
            continue
        if options.rolling:
            if not pool.is_live(columns[0]):
                raise ValueError(f"{columns[0]} is null, but a rolling history is kept in the row's first slot")
            reads.append(columns[0])
        if options.phase == "verify":
            writes = columns[:length]
        else:
            writes = [columns[0] if x.write_slots is None else _Use(write_slots[number], "write_slots", number)]
        yield _Row(number, length, reads * resumes[number], [use for use in writes if pool.is_live(use)])


def _audit_drafts(x: Operands, problem: Problem, rows: list[_Row]) -> None:
    parents = None if x.parents is None else x.parents.tolist()
    for number, length, _, _ in rows:
        if length > problem.longest_row:
            raise ValueError(
                f"cu_seqlens gives row {number} {length} tokens, but there is room for {problem.longest_row}"
            )
        for token in range(1, length):
            if parents is not None and not -1 <= (parent := parents[number][token]) < token:
                raise ValueError(f"parents[{number}, {token}] is {parent}; it must be -1 or an earlier token")
    if x.marks is None or x.accepted is None:
        return
    pending, accepted = x.marks[:, 0, 0].tolist(), x.accepted.tolist()
    for read in (use for row in rows for use in row.reads):
        drafts, count = -pending[read.slot], accepted[read.row]
        if drafts > 0 and not 0 <= count <= drafts:
            raise ValueError(
                f"accepted[{read.row}] is {count}; it must be from 0 to the slot's {drafts} pending drafts"
            )


def _checkpoints(x: Operands, problem: Problem, pool: _Slots, rows: list[_Row]) -> Iterator[_Use]:
    """The saves that a prefill makes."""
    every, table = problem.options.snapshot_every, _listed(x.snapshot_slots, problem)
    chosen = None if x.snapshot_positions is None else x.snapshot_positions.tolist()
    for number, length, _, _ in rows:
        positions = list(range(every, length + 1, every)) if chosen is None else chosen[number]
        for column, (slot, position) in enumerate(zip(table[number], positions, strict=False)):
            save = _Use(slot, "checkpoints.slots", number, column)
            if position == 0 or not pool.is_live(save):
                continue
            entry = f"checkpoints.positions[{number}, {column}] is {position}"
            if position < 0 or position % every:
                raise ValueError(f"{entry}, which is not a positive multiple of {every}")
            if position > length:
                raise ValueError(f"{entry}, past the row's {length} tokens")
            if chosen is not None and position in positions[column + 1 :]:
                raise ValueError(f"{entry}, which a later column repeats")
            yield save


def _audit_races(reads: list[_Use], writes: list[_Use]) -> None:
    writers: dict[int, _Use] = {}
    for write in writes:
        if (first := writers.setdefault(write.slot, write)) is not write:
            both = f"rows {first.row} and {write.row}" if write.column is None else f"{first} and {write}"
            raise ValueError(f"{write.argument} has a duplicate: {both} both write slot {write.slot}")
    for read in reads:
        if (writer := writers.get(read.slot, read)).row != read.row:
            raise ValueError(f"{read} reads slot {read.slot}, which row {writer.row} writes")
