"""What one row of a step reads and writes, worked out on the device from indices that are not trusted.

Kernels take three bundles: `x` holds the pointers, `s` their strides and `n` the sizes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...spec.problem import MAX_DRAFTS
from .addressing import at, is_draft_row, is_empty_row, is_own_row, row_tokens
from .reports import ACCEPTED, OFFSETS, PARENTS, SLOT, TOO_LONG, WRITE_SLOT, first_of
from .ring import Cursor, given_cursor, is_flush_due, marked_cursor

_MAX_DRAFTS = tl.constexpr(MAX_DRAFTS)


class Row(NamedTuple):
    """Slots are -1 where there is nothing to read or write."""

    index: tl.tensor
    first: tl.tensor  # tokens from here to `start` are padding
    start: tl.tensor
    length: tl.tensor  # 0 in a null row
    live: tl.tensor
    faults: tl.tensor  # what makes it null, unless it is padding
    home: tl.tensor  # the slot of its journal or its rolling history
    source: tl.tensor
    target: tl.tensor
    history: tl.tensor  # the slot of the inputs before it
    history_offset: tl.tensor
    new_history: tl.tensor  # the slot that takes its window
    cursor: Cursor  # empty without records


class Slots(NamedTuple):
    """Those of one or many rows, as their indices give them."""

    home: tl.tensor
    source: tl.tensor
    target: tl.tensor
    accepted: tl.tensor
    is_named: tl.tensor  # it is not padding
    faults: tl.tensor
    has_state: tl.tensor
    stays: tl.tensor  # it is empty and names one slot, which as padding it may share


@triton.jit
def slots_of(x: tl.tuple, s: tl.tuple, n: tl.tuple, index: tl.tensor, FORM: tl.constexpr) -> Slots:
    is_row, faults = index < n.rows, tl.zeros_like(index)
    home = index if x.slots is None else tl.load(x.slots + index * s.slots[0], is_row, -1)
    accepted = faults + (1 if FORM.has_table else 0)
    if x.accepted is not None:
        accepted = tl.load(x.accepted + index * s.accepted[0], is_row, 0)
    source = home
    if FORM.has_table:
        in_table = (accepted >= 1) & (accepted <= n.table_width)
        source = tl.where(in_table, tl.load(at(x.slots, s.slots, index, accepted - 1), is_row & in_table, -1), home)
        faults = first_of(faults, ~in_table, ACCEPTED)
    target = home if x.write_slots is None else tl.load(x.write_slots + index * s.write_slots[0], is_row, -1)
    is_named, is_outside = is_row & (source >= n.first_live_slot), source >= n.slot_count
    stays = is_empty_row(x, s, n, index) & (source == target) & FORM.pooled
    if FORM.rolling:
        is_named &= home >= n.first_live_slot
        is_outside |= home >= n.slot_count
        stays &= home == target
    faults = first_of(faults, is_outside, SLOT)
    if not FORM.verifies:
        is_target_outside = (target >= n.slot_count) & ~is_draft_row(x, s, n, index)
        faults = first_of(faults, is_target_outside, SLOT if x.write_slots is None else WRITE_SLOT)
    has_state = is_row if x.has_state is None else tl.load(x.has_state + index * s.has_state[0], is_row, 0) != 0
    return Slots(home, source, target, accepted, is_named, faults, has_state, stays)


@triton.jit
def _gives_way(x: tl.tuple, s: tl.tuple, n: tl.tuple, index: tl.tensor, own: Slots, FORM: tl.constexpr) -> tl.tensor:
    """Whether an empty row leaves its slot to a real row, or an earlier empty one, that names it too."""
    rivals = tl.zeros([32], tl.int32)
    for block in range(0, tl.where(own.stays & own.is_named, n.rows, 0), 32):
        rows = block + tl.arange(0, 32)
        other = slots_of(x, s, n, rows, FORM)
        names_it = (other.source == own.source) | (other.target == own.source)
        rivals |= (other.is_named & names_it & (~other.stays | (rows < index))).to(tl.int32)
    return tl.max(rivals) > 0


@triton.jit
def locate(x: tl.tuple, s: tl.tuple, n: tl.tuple, index: tl.tensor, head: tl.tensor, FORM: tl.constexpr) -> Row:
    index = tl.cast(index, tl.int32)
    own = slots_of(x, s, n, index, FORM)
    home, slot, target, accepted, is_named, faults, has_state, stays = own
    if x.cu_seqlens is not None and (x.marks is not None or x.record_counts is not None or x.has_state is not None):
        is_named &= ~_gives_way(x, s, n, index, own, FORM)
    if x.claims is not None:
        is_named &= is_own_row(x, n, index)
    has_slots = is_named & (faults == 0)
    resumes = has_slots & has_state

    first, start, end, has_tokens = row_tokens(x, s, n, index)
    faults = first_of(faults, ~has_tokens, OFFSETS)
    if FORM.verifies:
        faults = first_of(faults, end - start > n.longest_row, TOO_LONG)
    if x.parents is not None:
        drafts = tl.arange(0, _MAX_DRAFTS)
        is_draft = (faults == 0) & (drafts > 0) & (drafts < end - start)
        parents = tl.load(at(x.parents, s.parents, index, drafts), is_draft, -1)
        faults = first_of(faults, tl.max(((parents < -1) | (parents >= drafts)).to(tl.int32)) > 0, PARENTS)

    stores = has_slots & (target >= n.first_live_slot) & ~(stays & has_state) & (not FORM.verifies)
    slides = stores
    cursor: tl.tuple = ()
    if x.marks is not None:
        cursor, fault = marked_cursor(x, s, home, head, accepted, resumes)
        if x.accepted is not None or not FORM.commits:  # which leaves drafts pending
            faults = tl.where(faults != 0, faults, fault)
        if x.accepted is None and not FORM.commits:
            is_named &= (fault == 0) | (end > start) | ~has_tokens
        slides = (cursor.accepted != 0) | ~resumes | (not FORM.verifies)
    elif x.record_keys is not None:
        cursor, fault = given_cursor(x, s, n, index, home, has_slots, resumes)
        faults = tl.where(faults != 0, faults, fault)
        slides = has_slots & (not FORM.verifies)
    if x.marks is not None or x.record_counts is not None:
        stores = ~resumes | is_flush_due(x, s, n, cursor, index, end - start, FORM)

    live = is_named & (faults == 0)
    start = tl.where(live, start, end)
    # Without a pool the target is fresh memory, so even a row with bad offsets passes its state on.
    new_history = tl.where(slides & live, target, -1)
    target = tl.where(stores & live if FORM.pooled else stores, target, -1)
    source = tl.where(resumes, slot, -1)
    history, offset = source, tl.full([], 0, tl.int32)
    if FORM.rolling:
        history, offset = tl.where(resumes, home, -1), accepted - 1
    faults = tl.where(is_named & ~is_empty_row(x, s, n, index), faults, 0)
    if FORM.is_routed:  # the prefill has zeroed all that it did not run
        first = start
    length = end - start
    return Row(index, first, start, length, live, faults, home, source, target, history, offset, new_history, cursor)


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
