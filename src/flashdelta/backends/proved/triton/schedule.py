"""Turns offsets and slots into tables of work, on the device, and zeroes the output of every token that has none.

The prefill kernels trust these tables.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...device import Device
from ...gpu.launch import Pointer
from ...gpu.program import Program
from ...gpu.views import Views
from ...triton.jobs import EMPTY, JOB_FIELDS, WHOLE, Jobs, new_jobs, store_job
from ...triton.launch import Launch, follow_previous_kernel
from ...triton.tiling.setting import padded
from .addressing import ROW_BLOCK, at, row_bounds, row_offsets, row_slots, row_tokens


@dataclass(frozen=True, slots=True)
class Schedule:
    jobs: Jobs  # one for each row and head, longest first, and then the spare ones
    second_pass: Jobs  # all spare
    chunks: Pointer | None  # [chunk_count, (first token, tokens)]
    chunk_count: int
    snapshot_slots: Pointer | None  # of each whole chunk, by the token after it divided by the chunk length
    is_window: bool = False  # it covers only some of the call's chunks


@dataclass(frozen=True, slots=True)
class _Shape:
    chunk: int
    value_dim: int
    values: int
    pooled: bool


def add_schedule(
    program: Program, views: Views, device: Device, *, chunk: int, lanes: int, list_chunks: bool
) -> Schedule:
    problem, heads = views.problem, views.problem.value_heads
    jobs, second_pass = new_jobs(program, problem, lanes)
    chunk_count = problem.tokens // chunk + problem.rows
    chunks = program.scratch(torch.int32, chunk_count + 1, 2) if list_chunks else None
    snapshot_slots = program.scratch(torch.int32, problem.tokens // chunk + 1) if problem.snapshots else None
    spans = problem.rows + 1
    launch = Launch(
        schedule_kernel,
        grid=(spans, min(heads, triton.cdiv(2 * device.multiprocessors, spans))),
        pointers=(
            *(jobs.table, second_pass.table, chunks, snapshot_slots),
            *views.pointers("out cu_seqlens slots write_slots has_state snapshot_slots snapshot_positions"),
        ),
        arguments=(
            *views.strides_of("out rows snapshot_slots snapshot_positions"),
            *row_bounds(views),
            *(heads, lanes, problem.snapshots, problem.options.snapshot_every, *views.snapshot_range),
            _Shape(chunk, problem.value_dim, padded(problem.value_dim), problem.options.pooled),
        ),
        warps=4,
    )
    program.steps.append(launch)
    return Schedule(jobs, second_pass, chunks, chunk_count, snapshot_slots)


@triton.jit
def _rank(cu_seqlens: tl.tensor, stride: tl.tensor, row: tl.tensor, rows: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """A row's place when the longest go first, so that no long row starts late."""
    start, end = row_offsets(cu_seqlens, stride, row, row < rows, tokens)[:2]
    ahead = tl.zeros([ROW_BLOCK], tl.int32)
    for block in range(0, rows, ROW_BLOCK):
        other = block + tl.arange(0, ROW_BLOCK)
        starts, ends = row_offsets(cu_seqlens, stride, other, other < rows, tokens)[:2]
        excess = (ends - starts) - (end - start)
        ahead += ((excess > 0) | ((excess == 0) & (other < row))).to(tl.int32)
    return tl.sum(ahead)


@triton.jit
def _clear_jobs(table: tl.tensor, first: tl.tensor, count: tl.tensor) -> None:
    for block in range(0, count * JOB_FIELDS, 4 * ROW_BLOCK):
        field = block + tl.arange(0, 4 * ROW_BLOCK)
        tl.store(table + first * JOB_FIELDS + field, 0, field < count * JOB_FIELDS)


@triton.jit
def schedule_kernel(
    jobs: tl.tensor,
    second_pass: tl.tensor,
    chunks: tl.tensor,
    chunk_slots: tl.tensor,
    out: tl.tensor,
    cu_seqlens: tl.tensor,
    slots: tl.tensor,
    write_slots: tl.tensor,
    has_state: tl.tensor,
    snapshot_slots: tl.tensor,
    positions: tl.tensor,
    out_strides: tl.tuple,
    row_strides: tl.tuple,
    snapshot_slot_strides: tl.tuple,
    position_strides: tl.tuple,
    rows: tl.tensor,
    tokens: tl.tensor,
    row_length: tl.tensor,
    first_live_slot: tl.tensor,
    slot_count: tl.tensor,
    heads: tl.tensor,
    lanes: tl.tensor,
    snapshots: tl.tensor,
    every: tl.tensor,
    first_snapshot_slot: tl.tensor,
    snapshot_slot_count: tl.tensor,
    SHAPE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    C: tl.constexpr = SHAPE.chunk
    row = tl.program_id(0)
    source, target, has_slots = row_slots(
        slots, write_slots, has_state, row_strides, row, rows, first_live_slot, slot_count
    )
    rank = row if cu_seqlens is None else _rank(cu_seqlens, row_strides[0], row, rows, tokens)
    first, start, end, valid = row_tokens(cu_seqlens, row_strides[0], row, rows, tokens, row_length)
    start = tl.where(valid & has_slots, start, end)
    length = end - start

    values = tl.arange(0, SHAPE.values)[None, :]
    for block in range(first, start, 32):
        padding = block + tl.arange(0, 32)[:, None]
        for head in range(tl.program_id(1), heads, tl.num_programs(1)):
            pointers = at(out, out_strides, padding, head) + values
            tl.store(pointers, 0.0, (padding < start) & (values < SHAPE.value_dim))
    if tl.program_id(1) > 0:
        return

    first_chunk = first // C + row  # leaves each row room for a partial chunk
    if row < rows:
        # Without a pool the target is fresh memory, so even a row with bad offsets passes its state on.
        kind = tl.where(valid & has_slots if SHAPE.pooled else has_slots, WHOLE, EMPTY)
        for block in range(0, heads, ROW_BLOCK):
            some_heads = block + tl.arange(0, ROW_BLOCK)
            job = kind, start, length, some_heads, source, target, 0, first_chunk
            store_job(jobs, rank * heads + some_heads, job, some_heads < heads)
    else:
        _clear_jobs(jobs, rows * heads, 2 * lanes * heads + 1)
        _clear_jobs(second_pass, 0, lanes * heads + 1)

    if chunks is not None:
        owned_chunks = end // C - first // C + 1
        for block in range(0, owned_chunks, ROW_BLOCK):
            chunk = block + tl.arange(0, ROW_BLOCK)
            entry = chunks + 2 * (first_chunk + chunk)
            tl.store(entry, start + chunk * C, chunk < owned_chunks)
            tl.store(entry + 1, tl.minimum(length - chunk * C, C), chunk < owned_chunks)

    if chunk_slots is not None:
        for block in range(C, length + 1, ROW_BLOCK * C):
            position = block + tl.arange(0, ROW_BLOCK) * C
            column = position // every - 1
            if positions is not None:
                column = tl.full([ROW_BLOCK], -1, tl.int32)
                for candidate in range(snapshots):
                    column = tl.where(
                        tl.load(at(positions, position_strides, row, candidate)) == position, candidate, column
                    )
            wanted = (position % every == 0) & (column >= 0) & (column < snapshots)
            slot = tl.load(at(snapshot_slots, snapshot_slot_strides, row, column), wanted, -1)
            slot = tl.where((slot >= first_snapshot_slot) & (slot < snapshot_slot_count), slot, -1)
            tl.store(chunk_slots + (start + position) // C, slot.to(tl.int32), position <= length)
