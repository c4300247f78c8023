// Where a sequence stands in its ring of records. `spec/journal.py` has the layout, and `triton/ring.py` these rules.
#pragma once

#include "locate.cuh"
#include "shared.cuh"

enum Mark { kStart, kKept, kGroup, kDrafts, kLineages };

// What the caller says about one sequence's records.
struct GivenCursor {
  RecordRow ring;
  RecordStart start;
  RecordCount count;
  bool flush;
};

// What a journal knows. `lineage` is that of the last accepted draft.
struct Marks {
  int start, group, drafts;
  u64 kept, lineage;
};

struct Cursor {
  int start;     // the place of the oldest record
  u32 key_head;  // of the pending records
  u64 path;      // a bit for each place from the start whose record the state lacks
  u64 accepted;  // a bit for each of a journal's drafts that the sequence keeps
  i64 new_mark;  // lane i has mark i
};

DEVICE u64 low_bits(int count) { return count < 64 ? (u64(1) << count) - 1 : ~u64(0); }
DEVICE int bit_length(u64 bits) { return 64 - __clzll(bits); }

// For a place that is less than one turn past the end.
DEVICE u32 wrapped(const Params& params, u32 place) { return min(place, place - params.places); }

DEVICE i64* marks_of(const Params& params, const Place& place, u32 slot) {
  return params.marks + params.marks_strides(slot, place.head);
}

// A cursor is the second of three dependent loads, so it is sent on its way to the L2 a wave of CTAs ahead. As with a
// state, a wrong guess is harmless.
DEVICE void prefetch_marks(const Params& params, const Place& place, int sequence) {
  if (!kJournal || sequence >= params.sequences || threadIdx.x != 32 * 3) return;
  int slot = sequence;
  if constexpr (kHas<Slot>) slot = ld_volatile(params.slots + params.slots_strides(sequence));
  if (u32(slot) < params.slot_count) prefetch_l2(marks_of(params, place, slot));
}

DEVICE GivenCursor fetch_given_cursor(const Params& params, const Place& place) {
  GivenCursor given = {};
  if (!kRecords || place.sequence == params.sequences) return given;
  if (kHas<RecordRow>) given.ring = params.record_rows[params.record_rows_strides(place.sequence)];
  if (kHas<RecordStart>) given.start = params.record_starts[params.record_starts_strides(place.sequence)];
  if (kHas<RecordCount>) given.count = params.record_counts[params.record_counts_strides(place.sequence)];
  if (params.flush) given.flush = params.flush[params.flush_strides(place.sequence)];
  return given;
}

DEVICE Marks fetch_marks(const Params& params, const Place& place, const Sequence& seq, int accepted) {
  if (!kJournal || seq.source < 0) return {};
  const i64* marks = marks_of(params, place, seq.home);
  const bool has_lineage = kHas<Accepted> && u32(accepted) - 1 < params.marks_strides.inner - kLineages;
  return {int(marks[kStart]), int(marks[kGroup]), int(marks[kDrafts]), u64(marks[kKept]),
          has_lineage ? u64(marks[kLineages - 1 + accepted]) : 0};
}

// Accepts a live sequence's drafts, and decides whether it writes its state and where its tokens go.
DEVICE Cursor follow_cursor(const Params& params, const Place& place, Sequence& seq, const GivenCursor& given,
                            const Marks& marks, int accepted) {
  if (!kRecords) return {};
  const bool resumes = seq.source >= 0;
  Cursor cursor = {marks.start, place.head / params.by_key_group};
  int span, fault;
  bool is_due = given.flush | kCommit;
  if constexpr (kJournal) {
    const bool has_drafts = marks.drafts > 0;
    fault = kHas<Accepted> ? first_of(0, has_drafts & (u32(accepted) > u32(marks.drafts)), kAccepted)
                           : first_of(0, has_drafts & !kCommit, kPendingDrafts);  // a commit leaves them pending
    cursor.accepted = kHas<Accepted> && has_drafts && !fault ? marks.lineage : 0;
    cursor.path = marks.kept | cursor.accepted << (bit_length(marks.kept) & 63);
    span = bit_length(cursor.path);
    if (cursor.path && marks.group != params.key_group)  // the call's keys would not line up with theirs
      is_due = true, cursor.key_head = place.head / u32(max(marks.group, 1));
    seq.ring = seq.home;
  } else {
    seq.ring = kHas<RecordRow> ? clamp_index(given.ring) : seq.home;
    cursor.start = clamp_index(given.start), span = clamp_index(given.count);
    const bool is_outside = (u32(seq.ring) >= params.rings) | (u32(cursor.start) >= params.places);
    fault = first_of(0, is_outside | (u32(span) > u32(params.capacity)), kBadCursor);
    cursor.path = resumes && !fault ? low_bits(span) : 0;
  }
  if (fault && (kCommit || seq.length > 0) && place.head == 0 && threadIdx.x == 0) report(params, fault, place.sequence);

  const int room = params.capacity - span;
  is_due = kVerify ? (cursor.path != 0) & (is_due | (seq.length > room)) : is_due | (seq.length >= room);
  const bool flushes = kReadsRecords & (is_due | !resumes);
  const int first_free = wrapped(params, u32(cursor.start) + u32(span));
  seq.target = flushes && !fault ? seq.home : -1;
  seq.new_history = !fault && (!kVerify || (kJournal && (cursor.accepted || !resumes))) ? seq.home : -1;
  seq.first_record = fault ? Sequence::kMuted : !kVerify && flushes ? -1 : first_free;
  seq.continues = cursor.path && !flushes;

  const u64 kept = kVerify ? cursor.path : cursor.path | low_bits(seq.length) << (span & 63);
  const int drafts = kCommit && !kHas<Accepted> ? marks.drafts : kVerify ? seq.length : 0;
  const int group = kCommit ? marks.group : params.key_group, start = flushes ? first_free : cursor.start;
  cursor.new_mark = lane() == kKept ? (flushes ? 0 : kept) : lane() == kStart ? start : lane() == kGroup ? group : drafts;
  return cursor;
}

DEVICE void write_marks(const Params& params, const Place& place, const Sequence& seq, Shared& shared, i64 new_mark) {
  if (!kJournal || place.cta > 0 || seq.is_muted()) return;
  i64* marks = marks_of(params, place, seq.home);
  if (threadIdx.x < kLineages) marks[threadIdx.x] = new_mark;
  if (kVerify && threadIdx.x < seq.length)
    marks[kLineages + threadIdx.x] = kTree ? shared.tree.lineages[threadIdx.x] : low_bits(threadIdx.x + 1);
}
