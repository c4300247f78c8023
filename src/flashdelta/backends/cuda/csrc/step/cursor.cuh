// Where a sequence stands in its ring of records. `spec/journal.py` has the layout, and `triton/ring.py` these rules.
#pragma once

#include "locate.cuh"
#include "meeting.cuh"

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
  Path path;
  int span;      // the places from the path's start to the first free one
  int fault;     // that mutes the sequence
  u64 accepted;  // a bit for each of a journal's drafts that the sequence keeps
};

DEVICE u64 low_bits(int count) { return count < 64 ? (u64(1) << count) - 1 : ~u64(0); }
DEVICE int bit_length(u64 bits) { return 64 - __clzll(bits); }

// For a place that is less than one turn past the end.
DEVICE u32 wrapped(const Params& params, u32 place) { return min(place, place - params.places); }

DEVICE i64* marks_of(const Params& params, const Place& place, u32 slot) {
  return params.marks + params.marks_strides(slot, place.head);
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

// Whether a journal has room for so many drafts.
DEVICE bool has_lineage(const Params& params, int count) {
  return kHas<Accepted> && u32(count) - 1 < params.marks_strides.inner - kLineages;
}

DEVICE Marks fetch_marks(const Params& params, const Place& place, const Sequence& seq, int accepted) {
  if (!kJournal || seq.source < 0) return {};
  const i64* marks = marks_of(params, place, seq.home);
  return {int(marks[kStart]), int(marks[kGroup]), int(marks[kDrafts]), u64(marks[kKept]),
          has_lineage(params, accepted) ? u64(marks[kLineages - 1 + accepted]) : 0};
}

// Accepts a live sequence's drafts. Each warp that fetches records or drafts' inputs does this.
DEVICE Cursor find_cursor(const Params& params, const Place& place, const Sequence& seq, const GivenCursor& given,
                          const Marks& marks, int accepted) {
  if (!kRecords) return {};
  Cursor cursor = {{u32(seq.home), place.head / params.by_key_group, u32(marks.start)}};
  Path& path = cursor.path;
  if constexpr (kJournal) {
    const bool has_drafts = marks.drafts > 0;
    cursor.fault = kHas<Accepted> ? first_of(0, has_drafts & (u32(accepted) > u32(marks.drafts)), kAccepted)
                                  : first_of(0, has_drafts & !kCommit, kPendingDrafts);  // a commit leaves them pending
    cursor.accepted = kHas<Accepted> && has_drafts && !cursor.fault ? marks.lineage : 0;
    path.records = marks.kept | cursor.accepted << (bit_length(marks.kept) & 63);
    cursor.span = bit_length(path.records);
    if (marks.group != params.key_group && marks.group > 0) path.key_head = place.head / u32(marks.group);
  } else {
    if (kHas<RecordRow>) path.ring = clamp_index(given.ring);
    path.start = clamp_index(given.start), cursor.span = clamp_index(given.count);
    const bool is_outside = (path.ring >= params.rings) | (path.start >= params.places);
    cursor.fault = first_of(0, is_outside | (u32(cursor.span) > u32(params.capacity)), kCursor);
    path.records = seq.source >= 0 && !cursor.fault ? low_bits(cursor.span) : 0;
  }
  return cursor;
}

// Decides whether the sequence writes its state, and where its tokens go.
DEVICE void make_plan(const Params& params, const Place& place, Sequence seq, const GivenCursor& given,
                      const Marks& marks, const Cursor& cursor, u32 present, const Path& rest, Plan& plan) {
  if (!kRecords || threadIdx.x != 32 * (kWarps - 2)) return;
  const auto& [path, span, fault, accepted] = cursor;
  if (fault && (kCommit || seq.length > 0) && place.head == 0) report(params, fault, place.sequence);
  const bool resumes = seq.source >= 0, has_path = path.records != 0;
  const bool has_other_keys = kJournal & has_path & (marks.group != params.key_group);  // new ones would not line up
  const int room = params.capacity - span, first_free = wrapped(params, path.start + span);
  const bool is_wanted = given.flush | kCommit | has_other_keys;
  const bool is_due = kVerify ? has_path & (is_wanted | (seq.length > room)) : is_wanted | (seq.length >= room);
  const bool flushes = kReadsRecords & (is_due | !resumes);
  seq.target = flushes && !fault ? seq.home : -1;
  seq.new_history = !fault && (!kVerify || (kJournal && (accepted || !resumes))) ? seq.home : -1;
  seq.first_record = fault ? Sequence::kMuted : !kVerify && flushes ? -1 : first_free;
  seq.ring = path.ring, seq.continues = has_path && !flushes;
  plan.seq = seq, plan.sequence = place.sequence, plan.head = place.head, plan.present = present;
  if (kManyTiles) plan.rest = rest;
  if constexpr (kJournal) {
    plan.marks[kStart] = flushes ? first_free : path.start;
    plan.marks[kKept] = flushes ? 0 : kVerify ? path.records : path.records | low_bits(seq.length) << (span & 63);
    plan.marks[kGroup] = kCommit ? marks.group : params.key_group;
    plan.marks[kDrafts] = kCommit && !kHas<Accepted> ? marks.drafts : kVerify ? seq.length : 0;
  }
}

// With records, a thread reads these from the plan each time, because no register is free to hold them.
DEVICE const Sequence& planned(const Sequence& own) { return kRecords ? step_memory().plan.seq : own; }

DEVICE Place planned(Place own) {
  const Plan& plan = step_memory().plan;
  if (kRecords) own.sequence = plan.sequence, own.head = plan.head;
  return own;
}

DEVICE TokenTile planned(const TokenTile& own, int index) {
  if (!kRecords) return own;
  const Sequence& seq = step_memory().plan.seq;
  const int first = index * kTileTokens;
  // Even one token gets a loop, which makes the assembler update the state in place.
  return {seq.start + first, first, kOneToken ? seq.length : min(seq.length - first, kTileTokens)};
}

// Follows `finish_reading`.
DEVICE void write_marks(const Params& params, const Place& place, const Sequence& seq, Shared& shared) {
  if (!kJournal || (kMeets ? !is_head_s_last_reader(shared) : place.cta > 0) || place.warp > 1 || seq.is_muted())
    return;
  i64* marks = marks_of(params, place, seq.home);
  if (threadIdx.x < kLineages) marks[threadIdx.x] = shared.plan.marks[threadIdx.x];
  if (kVerify && threadIdx.x < seq.length)
    marks[kLineages + threadIdx.x] = kTree ? shared.tree.lineages[threadIdx.x] : low_bits(threadIdx.x + 1);
}
