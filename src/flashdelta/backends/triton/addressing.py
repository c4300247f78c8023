"""Where a row's tokens and states are. Offsets and slots are untrusted, and every address is 64-bit."""

import triton
import triton.language as tl

from ..gpu import routes
from .arithmetic import store

ROW_BLOCK = tl.constexpr(256)
CLAIM_FIELDS = tl.constexpr(routes.CLAIM_FIELDS)


@triton.jit
def row_offsets(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The start and end of one or many rows, or zeros where they are out of range, and whether they are in range."""
    if x.cu_seqlens is None:
        return tl.minimum(row, n.rows) * n.row_length, tl.minimum(row + 1, n.rows) * n.row_length, mask
    else:
        start = tl.load(x.cu_seqlens + row * s.cu_seqlens[0], mask, -1)
        end = tl.load(x.cu_seqlens + (row + 1) * s.cu_seqlens[0], mask, -1)
        in_range = (start >= 0) & (start <= end) & (end <= n.tokens)
        return tl.where(in_range, start, 0).to(tl.int32), tl.where(in_range, end, 0).to(tl.int32), in_range


@triton.jit
def row_tokens(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: tl.tensor) -> tl.tuple:
    """Return `(first, start, end, valid)`.

    The rows' spans `[first, end)` partition the tokens whatever the offsets hold, with row `rows` taking the
    trailing padding. A valid row's own tokens are `[start, end)`. The rest of a span is padding.
    """
    start, end, valid = row_offsets(x, s, n, row, row < n.rows)
    if x.cu_seqlens is None:
        if x.claims is not None:  # one-token rows of a prefill are not back to back
            length, start = end - start, tl.load(x.claims + row * CLAIM_FIELDS + 1)
            end = start + length
        first = start
    else:
        first = claimed_before(x, s, n, row)
        valid &= start >= first
        end = tl.where(row < n.rows, tl.maximum(first, end), n.tokens)
    return first, start, end, valid


@triton.jit
def claimed_before(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: tl.tensor) -> tl.tensor:
    """The end of the tokens of the earlier rows."""
    if x.claims is not None:
        return tl.load(x.claims + row * CLAIM_FIELDS)
    else:
        earlier_ends = tl.zeros([ROW_BLOCK], tl.int32)
        for block in range(0, row, ROW_BLOCK):
            earlier = block + tl.arange(0, ROW_BLOCK)
            earlier_ends = tl.maximum(earlier_ends, row_offsets(x, s, n, earlier, earlier < row)[1])
        return tl.max(earlier_ends)


@triton.jit
def is_own_row(x: tl.tuple, n: tl.tuple, row: tl.tensor) -> tl.tensor:
    """Whether this kernel runs it, and not another of the same call."""
    return tl.load(x.claims + row * CLAIM_FIELDS + 2) == n.route


@triton.jit
def is_draft_row(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: tl.tensor) -> tl.tensor:
    """Whether one or many rows of a prefill have drafts."""
    if x.is_draft is None:
        return row < 0
    else:
        start, end = row_offsets(x, s, n, row, row < n.rows)[:2]
        return tl.load(x.is_draft + row * s.is_draft[0], end > start, 0) != 0


@triton.jit
def is_empty_row(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: tl.tensor) -> tl.tensor:
    """Whether one or many rows are padding by their offsets, in range or not."""
    if x.cu_seqlens is None:
        return row >= n.rows
    else:
        offsets = x.cu_seqlens + row * s.cu_seqlens[0]
        return tl.load(offsets, row < n.rows, 0) == tl.load(offsets + s.cu_seqlens[0], row < n.rows, 0)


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
    """In the dtype that it is stored in."""
    if states is None:
        return tl.zeros([values.shape[0], tl.constexpr(VARIANT.keys)], tl.float32)
    else:
        pointers, mask = state_tile(states, strides, slot, head, values, VARIANT)
        return tl.load(pointers, mask, 0.0)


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
