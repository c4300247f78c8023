"""Where a row's tokens and states are. Offsets and slots are untrusted, and every address is 64-bit."""

import triton
import triton.language as tl

from ...gpu.views import Views
from ...triton.arithmetic import store

ROW_BLOCK = tl.constexpr(256)


def row_bounds(views: Views) -> tuple[int, int, int, int, int]:
    """The arguments that kernels pass on to `row_tokens` and `row_slots`."""
    problem = views.problem
    first_live_slot = int(problem.options.null_zero)
    return problem.rows, problem.tokens, problem.row_tokens or 0, first_live_slot, views.slot_count


@triton.jit
def row_offsets(
    cu_seqlens: tl.tensor, stride: tl.tensor, row: tl.tensor, mask: tl.tensor, tokens: tl.tensor
) -> tl.tuple:
    """The start and end of one or many rows, or zeros where they are out of range, and whether they are in range."""
    start = tl.load(cu_seqlens + row * stride, mask, -1)
    end = tl.load(cu_seqlens + (row + 1) * stride, mask, -1)
    in_range = (start >= 0) & (start <= end) & (end <= tokens)
    return tl.where(in_range, start, 0).to(tl.int32), tl.where(in_range, end, 0).to(tl.int32), in_range


@triton.jit
def row_tokens(
    cu_seqlens: tl.tensor, stride: tl.tensor, row: tl.tensor, rows: tl.tensor, tokens: tl.tensor, length: tl.tensor
) -> tl.tuple:
    """Return `(first, start, end, valid)`.

    The rows' spans `[first, end)` partition the tokens whatever the offsets hold, with row `rows` taking the
    trailing padding. A valid row's own tokens are `[start, end)`. The rest of a span is padding.
    """
    if cu_seqlens is None:
        first = tl.minimum(row, rows) * length
        start, end, valid = first, tl.minimum(row + 1, rows) * length, row < rows
    else:
        start, end, valid = row_offsets(cu_seqlens, stride, row, row < rows, tokens)
        earlier_ends = tl.zeros([ROW_BLOCK], tl.int32)
        for block in range(0, row, ROW_BLOCK):
            earlier = block + tl.arange(0, ROW_BLOCK)
            ends = row_offsets(cu_seqlens, stride, earlier, earlier < row, tokens)[1]
            earlier_ends = tl.maximum(earlier_ends, ends)
        first = tl.max(earlier_ends)
        valid &= start >= first
        end = tl.where(row < rows, tl.maximum(first, end), tokens)
    return first, start, end, valid


@triton.jit
def row_slots(
    slots: tl.tensor,
    write_slots: tl.tensor,
    has_state: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    first_live_slot: tl.tensor,
    slot_count: tl.tensor,
) -> tl.tuple:
    """Return `(source, target, live)`. A source of -1 means zeros, and a target of -1 means no store."""
    source = row if slots is None else tl.load(slots + row * strides[1], row < rows, -1)
    target = source if write_slots is None else tl.load(write_slots + row * strides[2], row < rows, -1)
    live = (row < rows) & (source >= first_live_slot) & (source < slot_count) & (target < slot_count)
    resumes = live if has_state is None else live & (tl.load(has_state + row * strides[3], row < rows, 0) != 0)
    stores = live & (target >= first_live_slot)
    return tl.where(resumes, source, -1).to(tl.int32), tl.where(stores, target, -1).to(tl.int32), live


@triton.jit
def at(base: tl.tensor, strides: tl.tuple, outer: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The address of one head at a token or a slot."""
    return base + tl.cast(outer, tl.int64) * strides[0] + tl.cast(head, tl.int64) * strides[1]


@triton.jit
def within(indices: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """`indices < SIZE`, folded away when tiles divide the axis."""
    return tl.full(indices.shape, True, tl.int1) if SIZE // TILE * TILE == SIZE else indices < SIZE


@triton.jit
def state_tile(
    states: tl.tensor, strides: tl.tuple, slot: tl.tensor, head: tl.tensor, values: tl.tensor, VARIANT: tl.constexpr
) -> tl.tuple:
    """The addresses and mask of some value rows of a state, as `[values, keys]` in either layout."""
    keys = tl.arange(0, VARIANT.keys)
    if VARIANT.key_major:
        offsets = values[:, None] + keys[None, :] * VARIANT.value_dim
    else:
        offsets = values[:, None] * VARIANT.key_dim + keys[None, :]
    mask = within(values, VARIANT.value_dim, values.shape[0])[:, None] & within(keys, VARIANT.key_dim, VARIANT.keys)
    return at(states, strides, slot, head) + offsets, mask & (slot >= 0)


@triton.jit
def load_state(
    states: tl.tensor, strides: tl.tuple, slot: tl.tensor, head: tl.tensor, values: tl.tensor, VARIANT: tl.constexpr
) -> tl.tensor:
    if states is None:
        return tl.zeros([values.shape[0], tl.constexpr(VARIANT.keys)], tl.float32)
    else:
        pointers, mask = state_tile(states, strides, slot, head, values, VARIANT)
        return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def store_state(
    states: tl.tensor,
    strides: tl.tuple,
    slot: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    state: tl.tensor,
    VARIANT: tl.constexpr,
) -> None:
    pointers, mask = state_tile(states, strides, slot, head, values, VARIANT)
    store(pointers, state, mask)
