"""What one row of a step reads and writes, worked out on the device from indices that are not trusted.

The step kernels take three bundles: `x` holds the pointers, `s` their strides and `n` the sizes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....spec.problem import MAX_DRAFTS
from .addressing import at, row_tokens

_MAX_DRAFTS = tl.constexpr(MAX_DRAFTS)


class Row(NamedTuple):
    """Slots are -1 where there is nothing to read or write."""

    index: tl.tensor
    first: tl.tensor  # tokens from here to `start` are padding
    start: tl.tensor
    length: tl.tensor  # 0 in a null row
    live: tl.tensor
    home: tl.tensor  # the slot of its journal or its rolling history
    source: tl.tensor
    target: tl.tensor
    history: tl.tensor  # the slot of the inputs before it
    history_offset: tl.tensor
    path: tl.tensor  # a bit for each of the journal's records that the state lacks
    first_record: tl.tensor  # where its own tokens are recorded, or -1


@triton.jit
def locate(x: tl.tuple, s: tl.tuple, n: tl.tuple, index: tl.tensor, head: tl.tensor, FORM: tl.constexpr) -> Row:
    index = tl.cast(index, tl.int32)
    ok = index < n.rows
    home = index if x.slots is None else tl.load(x.slots + index * s.slots[0], ok, -1)
    accepted = tl.full([], FORM.has_table, tl.int32)
    if x.accepted is not None:
        accepted = tl.load(x.accepted + index * s.accepted[0], ok, 0)
    slot = home
    if FORM.has_table:
        ok &= (accepted >= 1) & (accepted <= n.table_width)
        slot = tl.load(at(x.slots, s.slots, index, accepted - 1), ok, -1)
    ok &= (slot >= n.first_live_slot) & (slot < n.slot_count)
    if FORM.rolling:
        ok &= (home >= n.first_live_slot) & (home < n.slot_count)
    target = home if x.write_slots is None else tl.load(x.write_slots + index * s.write_slots[0], ok, -1)
    if not FORM.verifies:
        ok &= target < n.slot_count
    resumes = ok if x.has_state is None else ok & (tl.load(x.has_state + index * s.has_state[0], ok, 0) != 0)

    first, start, end, valid = row_tokens(x.cu_seqlens, s.rows[0], index, n.rows, n.tokens, n.row_length)
    if FORM.verifies:
        valid &= end - start <= n.longest_row
    if x.parents is not None:
        drafts = tl.arange(0, _MAX_DRAFTS)
        parents = tl.load(at(x.parents, s.parents, index, drafts), valid & (drafts > 0) & (drafts < end - start), -1)
        valid &= tl.max(((parents < -1) | (parents >= drafts)).to(tl.int32)) == 0

    path, first_record = tl.full([], 0, tl.int64), tl.full([], -1, tl.int32)
    stores = ok & (target >= n.first_live_slot) & (not FORM.verifies)
    if x.marks is not None:
        marks = at(x.marks, s.marks, home, head)
        pending = tl.load(marks, resumes, 0)
        valid &= (pending >= 0) | ((accepted >= 0) & (accepted <= -pending))
        path = tl.load(marks + accepted, valid & (pending < 0) & (accepted > 0), 0)
        path = tl.where(pending > 0, (tl.full([], 1, tl.int64) << pending) - 1, path)
        if FORM.verifies:
            stores, first_record = (path != 0) | ~resumes, tl.full([], 0, tl.int32)
        else:
            stores = ~resumes | (pending < 0) | (pending + end - start >= n.capacity)
            first_record = tl.where(stores, -1, pending).to(tl.int32)

    live = ok & valid
    start = tl.where(live, start, end)
    # Without a pool the target is fresh memory, so even a row with bad offsets passes its state on.
    target = tl.where(stores & live if FORM.pooled else stores, target, -1)
    source = tl.where(resumes, slot, -1)
    history, offset = source, tl.full([], 0, tl.int32)
    if FORM.rolling:
        history, offset = tl.where(resumes, home, -1), accepted - 1
    return Row(index, first, start, end - start, live, home, source, target, history, offset, path, first_record)


@triton.jit
def parent_of(x: tl.tuple, s: tl.tuple, row: Row, step: tl.tensor) -> tl.tensor:
    """The step before one of a row's. Negative steps count back into its history."""
    parent = step - 1
    if x.parents is not None:
        is_draft = (step > 0) & (step < row.length)
        parent = tl.where(is_draft, tl.load(at(x.parents, s.parents, row.index, step), is_draft).to(tl.int32), parent)
    return parent


@triton.jit
def lineage(x: tl.tuple, s: tl.tuple, row: Row, step: tl.tensor) -> tl.tensor:
    """A bit for a step and for each of its ancestors."""
    one, step = tl.full([], 1, tl.int64), tl.cast(step, tl.int32)
    if x.parents is None:
        bits = ((one << step) - 1) | (one << step)
    else:
        bits = one - 1
        while step >= 0:
            bits |= one << step
            step = parent_of(x, s, row, step)
    return bits


@triton.jit
def snapshot_place(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: Row, step: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The slot or buffer row, or else -1, and the column that take what is saved after a step."""
    column = row.length - 1 - step if FORM.newest_first else step
    place = row.index
    if x.snapshot_slots is not None:
        place = tl.load(at(x.snapshot_slots, s.snapshot_slots, row.index, step))
    is_saved = (place >= n.first_snapshot_slot) & (place < n.snapshot_slot_count) & (column < n.snapshots)
    return tl.where(is_saved, place, -1), tl.cast(column, tl.int64)
