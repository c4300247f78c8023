"""Turns offsets and slots into tables of work, on the device, and zeroes the output of every token that has none.

The prefill kernels trust these tables.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..device import Device
from ..gpu.counts import cdiv, least
from ..gpu.form import Form, Sizes, spare_workers
from ..gpu.launch import Pointer, Strides
from ..gpu.program import Program
from ..gpu.views import Views
from .addressing import ROW_BLOCK, at, claimed_before, row_offsets
from .jobs import EMPTY, JOB_FIELDS, WHOLE, Jobs, new_jobs, store_job
from .launch import Launch, follow_previous_kernel
from .locate import Row, locate
from .reports import report
from .sharing import find_shared_slots
from .tiling.setting import padded

_PADDING_TOKENS = tl.constexpr(32)
_POINTERS = (
    "jobs second_pass chunks token_slots out cu_seqlens slots write_slots has_state target snapshots snapshot_slots "
    "snapshot_positions accepted is_draft claims mailbox"
)


@dataclass(frozen=True, slots=True)
class Schedule:
    jobs: Jobs  # one for each row and head, longest first, and then the spare ones
    second_pass: Jobs  # all spare
    chunks: Pointer  # [chunk_count, (first token, tokens)]
    chunk_count: int
    snapshot_slots: Pointer | None  # for the state after each token, or -1
    is_window: bool = False  # it covers only some of the call's chunks
    first_chunk: int = 0


@dataclass(frozen=True, slots=True)
class _Shape:
    chunk: int
    value_dim: int
    values: int


def add_schedule(program: Program, views: Views, device: Device, *, chunk: int, lanes: int) -> Schedule:
    problem, heads = views.problem, views.problem.value_heads
    jobs, second_pass = new_jobs(program, problem, lanes)
    chunk_count = problem.tokens // chunk + problem.rows
    chunks = program.scratch(torch.int32, chunk_count + 1, 2)
    snapshot_slots = program.scratch(torch.int32, problem.tokens) if problem.snapshots else None
    tables = {"jobs": jobs.table, "second_pass": second_pass.table, "chunks": chunks, "token_slots": snapshot_slots}
    pointers, strides = views.replaced(**{name: (table, Strides((0,))) for name, table in tables.items()}).bundle(
        _POINTERS
    )
    spans, shape = problem.rows + 1, _Shape(chunk, problem.value_dim, padded(problem.value_dim))
    shares = least(heads, cdiv(2 * device.multiprocessors, spans))
    trailing = 0 if problem.row_tokens is not None else cdiv(2 * device.multiprocessors, shares)
    trailing = least(trailing, cdiv(problem.tokens, _PADDING_TOKENS.value))
    grid = spans + trailing + spare_workers(views), shares
    arguments = strides, Sizes.of(views), lanes, trailing, Form.of(views), shape
    program.steps.append(Launch(schedule_kernel, grid, pointers, arguments, warps=4))
    return Schedule(jobs, second_pass, chunks, chunk_count, snapshot_slots)


@triton.jit
def _rank(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: tl.tensor) -> tl.tensor:
    """A row's place when the longest go first, so that no long row starts late."""
    start, end = row_offsets(x, s, n, row, row < n.rows)[:2]
    ahead = tl.zeros([ROW_BLOCK], tl.int32)
    for block in range(0, n.rows, ROW_BLOCK):
        other = block + tl.arange(0, ROW_BLOCK)
        starts, ends = row_offsets(x, s, n, other, other < n.rows)[:2]
        excess = (ends - starts) - (end - start)
        ahead += ((excess > 0) | ((excess == 0) & (other < row))).to(tl.int32)
    return tl.sum(ahead)


@triton.jit
def _clear_jobs(table: tl.tensor, first: tl.tensor, count: tl.tensor) -> None:
    for block in range(0, count * JOB_FIELDS, 4 * ROW_BLOCK):
        field = block + tl.arange(0, 4 * ROW_BLOCK)
        tl.store(table + first * JOB_FIELDS + field, 0, field < count * JOB_FIELDS)


@triton.jit
def _list_chunks(x: tl.tuple, row: Row, C: tl.constexpr) -> None:
    """A row owns the entries of its padding too, and leaves them empty."""
    first, count = row.first // C - row.start // C, (row.start + row.length) // C - row.start // C + 1
    for block in range(first, count, ROW_BLOCK):
        chunk = block + tl.arange(0, ROW_BLOCK)
        entry = x.chunks + 2 * (row.start // C + row.index + chunk)
        tl.store(entry, row.start + chunk * C, chunk < count)
        tl.store(entry + 1, tl.where(chunk < 0, 0, tl.minimum(row.length - chunk * C, C)), chunk < count)


@triton.jit
def _checkpoint_slot(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: Row, column: tl.tensor) -> tl.tensor:
    is_column = (column >= 0) & (column < n.snapshots)
    slot = tl.load(at(x.snapshot_slots, s.snapshot_slots, row.index, column), is_column, -1)
    return tl.where((slot >= n.first_snapshot_slot) & (slot < n.snapshot_slot_count), slot, -1).to(tl.int32)


@triton.jit
def _list_checkpoints(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: Row) -> None:
    before = x.token_slots + row.start - 1
    for block in range(1, row.length + 1, 4 * ROW_BLOCK):
        positions, slots = block + tl.arange(0, 4 * ROW_BLOCK), -1
        if x.snapshot_positions is None:
            columns = tl.where(positions % n.snapshot_every == 0, positions // n.snapshot_every - 1, -1)
            slots = _checkpoint_slot(x, s, n, row, columns)
        tl.store(before + positions, slots, positions <= row.length)
    if x.snapshot_positions is not None:
        tl.debug_barrier()
        for column in range(n.snapshots):  # in order, so that the last to name a position gets it
            position = tl.load(at(x.snapshot_positions, s.snapshot_positions, row.index, column))
            is_due = (position > 0) & (position <= row.length)
            tl.store(before + position, _checkpoint_slot(x, s, n, row, column), is_due)


@triton.jit
def _zero_output(
    x: tl.tuple, s: tl.tuple, n: tl.tuple, first: tl.tensor, end: tl.tensor, stride: tl.tensor, SHAPE: tl.constexpr
) -> None:
    values = tl.arange(0, SHAPE.values)[None, :]
    for block in range(first, end, stride):
        tokens = block + tl.arange(0, _PADDING_TOKENS)[:, None]
        for head in range(tl.program_id(1), n.heads, tl.num_programs(1)):
            tl.store(at(x.out, s.out, tokens, head) + values, 0.0, (tokens < end) & (values < SHAPE.value_dim))


@triton.jit
def schedule_kernel(
    x: tl.tuple,
    s: tl.tuple,
    n: tl.tuple,
    lanes: tl.tensor,
    trailing: tl.tensor,
    FORM: tl.constexpr,
    SHAPE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    C: tl.constexpr = SHAPE.chunk
    index = tl.program_id(0)
    if index > n.rows + trailing:
        if tl.program_id(1) == 0:
            find_shared_slots(x, s, n, index - n.rows - trailing - 1, FORM)
        return
    if index > n.rows:  # most of a captured graph's buffer may be trailing padding, so many programs share it
        first = claimed_before(x, s, n, n.rows) + (index - n.rows - 1) * _PADDING_TOKENS
        _zero_output(x, s, n, first, n.tokens, trailing * _PADDING_TOKENS, SHAPE)
        return
    rank = index if x.cu_seqlens is None else _rank(x, s, n, index)
    row = locate(x, s, n, index, 0, FORM)
    if index < n.rows:
        _zero_output(x, s, n, row.first, row.start, _PADDING_TOKENS, SHAPE)
    if tl.program_id(1) > 0:
        return

    report(x.mailbox, n.tolerated, row.faults, index)
    if index < n.rows:
        kind = tl.where(row.live | (row.target >= 0), WHOLE, EMPTY)
        # Chunks are numbered so that each row has room for a partial one, and a chunk's number gives its row.
        first_chunk = row.start // C + index
        for block in range(0, n.heads, ROW_BLOCK):
            heads = block + tl.arange(0, ROW_BLOCK)
            job = kind, row.start, row.length, heads, row.source, row.target, 0, first_chunk, row.source
            store_job(x.jobs, rank * n.heads + heads, job, heads < n.heads)
        if x.token_slots is not None:
            _list_checkpoints(x, s, n, row)
    else:
        _clear_jobs(x.jobs, n.rows * n.heads, 2 * lanes * n.heads + 1)
        _clear_jobs(x.second_pass, 0, lanes * n.heads + 1)
    _list_chunks(x, row, C)
