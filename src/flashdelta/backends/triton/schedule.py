"""Turns offsets and slots into tables of work, on the device, and zeroes the output of every token that has none.

The prefill kernels of both GPU back ends trust these tables, so only this kernel has to distrust the caller.

A *piece* is a run of one row's tokens that one program carries a state through. A row is one piece unless it is long
and there are too few heads to fill the card. Then it is cut wherever it crosses a multiple of `cut_tokens`:

1. The first pass runs the first piece. It also summarises each middle piece as `S_out = S_in M + N`, by running it
   from zeros (N) and, with no values written, from the identity (M).
2. `chain_kernel` composes the summaries into the state at every cut.
3. The second pass runs each later piece from its cut.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...device import Device
from .addressing import ROW_BLOCK, at, row_bounds, row_offsets, row_slots, row_tokens
from .launch import Launch, Pointer, Program
from .variant import padded
from .views import Views

# A piece's kind says where its state comes from and goes, and whether it writes output.
EMPTY = tl.constexpr(0)
WHOLE = tl.constexpr(1)  # source slot -> target slot
FIRST = tl.constexpr(2)  # source slot -> carry
RESUMED = tl.constexpr(3)  # carry -> target slot
LOCAL = tl.constexpr(4)  # zeros -> carry, no output
TRANSITION = tl.constexpr(5)  # identity -> carry, no output, no values
# kind, first token, tokens, source, target, first chunk; then, in a table's first piece only, a work counter
PIECE_FIELDS = tl.constexpr(8)
COUNTER_FIELD = tl.constexpr(6)

_MIN_CUT_TOKENS = 128
_SPLIT_OVERHEAD_TOKENS = 512  # what two more launches and the chain cost, in tokens of one piece


@dataclass(frozen=True, slots=True)
class Pass:
    table: Pointer
    pieces: int


@dataclass(frozen=True, slots=True)
class Schedule:
    passes: list[Pass]
    cuts: int
    carries: Pointer  # [cuts, (N, M), heads, max(K, V), K] in fp32
    chunks: Pointer | None  # [chunk_count, (first token, tokens)]
    chunk_count: int


def plan_cuts(views: Views, chunk: int, lanes: int) -> tuple[int, int, int]:
    """Return the number of cuts, their spacing, and the shortest row worth cutting.

    `lanes` pieces of each head can run side by side. A cut row takes about three pieces' time.
    """
    problem = views.problem
    spacing = triton.cdiv(max(_MIN_CUT_TOKENS, triton.cdiv(problem.tokens, lanes + 1)), chunk) * chunk
    shortest = 3 * spacing + _SPLIT_OVERHEAD_TOKENS
    longest = problem.tokens if problem.row_tokens is None else problem.row_tokens
    if problem.options.batch_invariant or longest < shortest:
        return 0, 1, problem.tokens + 1
    return triton.cdiv(problem.tokens, spacing) - 1, spacing, shortest


def add_schedule(program: Program, views: Views, device: Device, *, chunk: int, lanes: int, list_chunks: bool) -> Schedule:
    problem = views.problem
    cuts, cut_tokens, shortest_cut_row = plan_cuts(views, chunk, lanes)
    passes = [Pass(program.scratch(torch.int32, n + 1, PIECE_FIELDS.value), n) for n in (problem.rows + 2 * cuts, cuts)]
    carry_shape = (problem.value_heads, max(problem.key_dim, problem.value_dim), problem.key_dim)
    carries = program.scratch(torch.float32, cuts, 2, *carry_shape)
    chunk_count = problem.tokens // chunk + problem.rows
    chunks = program.scratch(torch.int32, chunk_count + 1, 2) if list_chunks else None
    spans = problem.rows + 1
    launch = Launch(
        schedule_kernel,
        grid=(spans, min(problem.value_heads, triton.cdiv(2 * device.multiprocessors, spans))),
        pointers=(passes[0].table, passes[1].table, chunks, *views.pointers("out cu_seqlens slots write_slots has_state")),
        arguments=(
            *views.strides_of("out rows"),
            *row_bounds(views),
            problem.value_heads,
            cuts,
            cut_tokens,
            shortest_cut_row,
            _Shape(chunk, problem.value_dim, padded(problem.value_dim), problem.options.pooled),
        ),
        warps=4,
    )
    program.steps.append(launch)
    return Schedule(passes if cuts else passes[:1], cuts, carries, chunks, chunk_count)


@dataclass(frozen=True, slots=True)
class _Shape:
    chunk: int
    value_dim: int
    values: int
    pooled: bool


@triton.jit
def load_piece(table: tl.tensor, index: tl.tensor) -> tl.tuple:
    at = table + index * PIECE_FIELDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit
def store_piece(table: tl.tensor, index: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(table + index * PIECE_FIELDS + field, fields[field], mask)


@triton.jit
def carry_tile(
    carries: tl.tensor, index: tl.tensor, head: tl.tensor, heads: tl.tensor, rows: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """The address of the start of some rows of a carried matrix."""
    return carries + ((index * heads + head) * (K if K > V else V) + rows[:, None]) * K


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
def schedule_kernel(
    first_pass: tl.tensor,
    second_pass: tl.tensor,
    chunks: tl.tensor,
    out: tl.tensor,
    cu_seqlens: tl.tensor,
    slots: tl.tensor,
    write_slots: tl.tensor,
    has_state: tl.tensor,
    out_strides: tl.tuple,
    row_strides: tl.tuple,
    rows: tl.tensor,
    tokens: tl.tensor,
    row_length: tl.tensor,
    first_live_slot: tl.tensor,
    slot_count: tl.tensor,
    heads: tl.tensor,
    cuts: tl.tensor,
    cut_tokens: tl.tensor,
    shortest_cut_row: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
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

    tl.store(first_pass + COUNTER_FIELD, 0, row == 0)
    tl.store(second_pass + COUNTER_FIELD, 0, row == 0)
    # Without a pool the target is fresh memory, so even a row with bad offsets passes its state on.
    runs = valid & has_slots if SHAPE.pooled else has_slots
    is_cut = length >= shortest_cut_row
    first_chunk = first // C + row  # leaves each row room for a partial chunk
    kind = tl.where(runs & ~is_cut, WHOLE, EMPTY)
    store_piece(first_pass, rank, (kind, start, length, source, target, first_chunk), row < rows)

    if chunks is not None:
        owned_chunks = end // C - first // C + 1
        for block in range(0, owned_chunks, ROW_BLOCK):
            chunk = block + tl.arange(0, ROW_BLOCK)
            entry = chunks + 2 * (first_chunk + chunk)
            tl.store(entry, start + chunk * C, chunk < owned_chunks)
            tl.store(entry + 1, tl.minimum(length - chunk * C, C), chunk < owned_chunks)

    margin = tl.maximum(cut_tokens // 4, C)  # a cut closer than this to an end of its row is not made
    for block in range(0, cuts, ROW_BLOCK):
        cut = block + tl.arange(0, ROW_BLOCK)
        position = (cut + 1) * cut_tokens
        owned = (cut < cuts) & (position >= first) & (position < end)
        offset = tl.maximum(position - start, 0) // C * C
        made = is_cut & (offset >= margin) & (offset <= length - margin)
        is_first, is_last = offset - cut_tokens < margin, offset + cut_tokens > length - margin

        before = tl.where(is_first, 0, offset - cut_tokens)
        where, size, chunk = start + before, offset - before, first_chunk + before // C
        kinds = tl.where(made, tl.where(is_first, FIRST, LOCAL), EMPTY)
        store_piece(first_pass, rows + 2 * cut, (kinds, where, size, source, 2 * cut, chunk), owned)
        kinds = tl.where(made & ~is_first, TRANSITION, EMPTY)
        store_piece(first_pass, rows + 2 * cut + 1, (kinds, where, size, source, 2 * cut + 1, chunk), owned)

        where, size, chunk = start + offset, tl.where(is_last, length - offset, cut_tokens), first_chunk + offset // C
        kinds = tl.where(made, RESUMED, EMPTY)
        store_piece(second_pass, cut, (kinds, where, size, 2 * cut, tl.where(is_last, target, -1), chunk), owned)
