"""Where a row stands in its ring of records. `spec/journal.py` has the layout, and `cursor.cuh` the same rules."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...spec import journal
from .addressing import at
from .reports import ACCEPTED, CURSOR, PENDING_DRAFTS, first_of

START, KEPT, GROUP = map(tl.constexpr, (journal.START, journal.KEPT, journal.GROUP))
DRAFTS, LINEAGES = map(tl.constexpr, (journal.DRAFTS, journal.LINEAGES))


class Cursor(NamedTuple):
    ring: tl.tensor
    start: tl.tensor  # the place of its oldest record
    span: tl.tensor  # the places from there to its first free one
    path: tl.tensor  # a bit for each of those that belongs to the sequence
    group: tl.tensor  # the value heads that share each of their keys
    drafts: tl.tensor  # those that a journal had pending
    accepted: tl.tensor  # a bit for each of those that this call keeps


@triton.jit
def low_bits(count: tl.tensor) -> tl.tensor:
    return tl.where(count < 64, (tl.full([], 1, tl.int64) << tl.minimum(count, 63)) - 1, -1)


@triton.jit
def bit_length(bits: tl.tensor) -> tl.tensor:
    places = tl.arange(0, 64)
    return tl.max(tl.where((bits >> places) & 1 != 0, places + 1, 0))


@triton.jit
def marked_cursor(
    x: tl.tuple, s: tl.tuple, slot: tl.tensor, head: tl.tensor, count: tl.tensor, resumes: tl.tensor
) -> tl.tuple:
    """A journal's, after `count` of its drafts are accepted, and the fault if they cannot be."""
    marks = at(x.marks, s.marks, slot, head)
    start, kept = tl.load(marks + START, resumes, 0).to(tl.int32), tl.load(marks + KEPT, resumes, 0)
    group, drafts = tl.load(marks + GROUP, resumes, 0).to(tl.int32), tl.load(marks + DRAFTS, resumes, 0).to(tl.int32)
    if x.accepted is None:
        fault = tl.where(drafts > 0, PENDING_DRAFTS, 0)
    else:
        fault = tl.where((drafts > 0) & ((count < 0) | (count > drafts)), ACCEPTED, 0)
    count = tl.where((count > 0) & (count <= drafts), count, 0).to(tl.int32)
    accepted, settled = tl.load(marks + (LINEAGES - 1) + count, count > 0, 0), bit_length(kept)
    path = kept | accepted << tl.minimum(settled, 63)
    return Cursor(slot, start, settled + count, path, tl.maximum(group, 1), drafts, accepted), fault


@triton.jit
def _given(values: tl.tensor, strides: tl.tuple, index: tl.tensor, mask: tl.tensor, end: tl.tensor) -> tl.tuple:
    """One of the caller's indices, or 0, and whether it was out of range."""
    value = tl.zeros_like(index) if values is None else tl.load(values + index * strides[0], mask, 0)
    is_outside = mask & ((value < 0) | (value >= end))
    return tl.where(is_outside, 0, value).to(tl.int32), is_outside


@triton.jit
def given_cursor(
    x: tl.tuple, s: tl.tuple, n: tl.tuple, index: tl.tensor, slot: tl.tensor, has_slot: tl.tensor, resumes: tl.tensor
) -> tl.tuple:
    """The caller's, and the fault if it is out of range."""
    ring, is_outside = _given(x.record_rows, s.record_rows, index, has_slot, n.rings)
    start, is_past = _given(x.record_starts, s.record_starts, index, has_slot, n.places)
    count, is_over = _given(x.record_counts, s.record_counts, index, has_slot, n.capacity + 1)
    none, path = tl.full([], 0, tl.int64), tl.where(resumes, low_bits(count), 0)
    cursor = Cursor(slot if x.record_rows is None else ring, start, count, path, n.key_group, none, none)
    return cursor, first_of(tl.zeros_like(index), is_outside | is_past | is_over, CURSOR)


@triton.jit
def is_flush_due(
    x: tl.tuple, s: tl.tuple, n: tl.tuple, cursor: Cursor, index: tl.tensor, length: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """For a row that resumes."""
    is_due = (cursor.path != 0) & (cursor.group != n.key_group)  # the call's keys would not line up with theirs
    if x.flush is not None:
        is_due |= tl.load(x.flush + index * s.flush[0], index < n.rows, 0) != 0
    if FORM.verifies:
        return (cursor.path != 0) & (is_due | (cursor.span + length > n.capacity) | FORM.commits)
    else:
        return is_due | (length >= n.capacity - cursor.span)
