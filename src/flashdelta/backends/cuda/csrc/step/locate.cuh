// What one sequence reads and writes, from indices that are not trusted. `triton/locate.py` has the same rules.
#pragma once

#include "params.cuh"

// Slots are -1 where there is nothing to read or write.
struct Sequence {
  int first, start, length;  // tokens from `first` to `start` are padding
  bool live;
  int faults;  // what makes it null, unless it is padding
  int home;    // the slot of its journal or its rolling history
  int source, target;
  int history, history_offset;  // where the inputs before it are
  // Where there are records, a `Plan` gives these and the target.
  int new_history;   // the slot that takes its window
  int ring;          // of its records
  int first_record;  // the place of its first token's, or negative
  bool continues;    // that record follows others that the stored state lacks

  // A muted sequence is null because of its cursor. Another sequence with the same slot may be moving that, so its CTAs
  // could disagree, and none may leave before a barrier. It runs on, outputs zeros and stores nothing.
  static constexpr int kMuted = -2;
  DEVICE bool is_muted() const { return kRecords && first_record == kMuted; }
};

DEVICE Offsets offsets_of(const Params& params, int sequence) {
  if (kOneToken) return {sequence, sequence + 1, true, false};
  if (!kHas<Offset>) return {sequence * params.sequence_length, (sequence + 1) * params.sequence_length, true, false};
  const Offset start = params.cu_seqlens[params.cu_seqlens_strides(min(sequence, params.sequences))];
  const Offset end = params.cu_seqlens[params.cu_seqlens_strides(min(sequence + 1, params.sequences))];
  const bool in_range = (sequence < params.sequences) & (0 <= start) & (start <= end) & (end <= params.tokens);
  return {in_range ? int(start) : 0, in_range ? int(end) : 0, in_range, start == end};
}

// The spans [first, end) partition the tokens whatever the offsets hold. An extra sequence takes the trailing padding.
struct Span : Offsets { int first; };

// The end of the tokens of the earlier sequences.
DEVICE int claimed_before(const Params& params, int sequence) {
  if (kClaims) return params.claims[sequence].first;
  const auto earlier_end = [&](int index) { return offsets_of(params, index).end * (index < sequence); };
  int first = max(earlier_end(lane()), earlier_end(32 + lane()));
#pragma unroll 1
  for (int base = 64; base < sequence; base += 64)
    first = max(first, max(earlier_end(base + lane()), earlier_end(base + 32 + lane())));
  return __reduce_max_sync(kFullMask, first);
}

DEVICE Span span_of(const Params& params, int sequence) {
  // One-token sequences of a prefill are not back to back.
  const Offsets own = offsets_of(params, kOneToken && kClaims ? params.claims[sequence].start : sequence);
  if (kOneToken || !kHas<Offset>) return {own, own.start};
  const int first = claimed_before(params, sequence);
  const int end = sequence == params.sequences ? params.tokens : max(first, own.end);
  return {{own.start, end, own.in_range && own.start >= first, own.is_empty}, first};
}

// A sequence's indices as loaded. The warp loads all its columns of a slot table, so no load waits for `accepted`.
struct Indices {
  Slot columns[2];
  WriteSlot write_slot;
  Accepted accepted;
  bool has_state = true;

  DEVICE int count() const { return kHas<Accepted> ? clamp_index(accepted) : kTable; }
};

DEVICE Indices fetch_scalars(const Params& params, int sequence) {
  Indices x = {};
  if (kHas<WriteSlot>) x.write_slot = params.write_slots[params.write_slots_strides(sequence)];
  if (kHas<Accepted>) x.accepted = params.accepted[params.accepted_strides(sequence)];
  if (params.has_state) x.has_state = params.has_state[params.has_state_strides(sequence)];
  return x;
}

DEVICE Indices fetch_indices(const Params& params, const Place& place) {
  if (kHas<Offset> && place.sequence == params.sequences) return {};
  Indices x = fetch_scalars(params, place.sequence);
#pragma unroll
  for (int half = 0; kHas<Slot> && half < 1 + kTable; ++half) {
    const int column = kTable ? min(32 * half + lane(), params.table_width - 1) : 0;
    x.columns[half] = params.slots[params.slots_strides(place.sequence, column)];
  }
  return x;
}

// With a bad count, the first column says whether the sequence is padding.
DEVICE int resumed_column(const Params& params, const Indices& x) {
  return u32(x.count()) - 1 < params.table_width ? x.count() - 1 : 0;
}

struct Slots {
  int source, target;
  bool is_named;  // it is not padding
  bool stays;     // it is empty and names a single slot, so it may be padding that repeats another's slot
  int faults;
};

DEVICE Slots slots_of(const Params& params, const Indices& x, int home, int source, const Offsets& tokens) {
  const int target = kHas<WriteSlot> ? clamp_index(x.write_slot) : home;
  const int least = kRolling ? min(source, home) : source, most = kRolling ? max(source, home) : source;
  const bool stays = tokens.is_empty & bool(params.pooled) & (least == target) & (most == target);
  int faults = first_of(0, kTable && u32(x.count()) - 1 >= params.table_width, kAccepted);
  faults = first_of(faults, most >= params.slot_count, kSlot);
  faults = first_of(faults, !kVerify && target >= params.slot_count, kHas<WriteSlot> ? kWriteSlot : kSlot);
  return {source, target, least >= params.first_live_slot, stays, faults};
}

// Loads the slots of any sequence. Each lane may ask for a different one.
DEVICE Slots slots_at(const Params& params, int sequence, const Indices& x, const Offsets& tokens) {
  const auto column = [&](int at) {
    return kHas<Slot> ? clamp_index(params.slots[params.slots_strides(sequence, at)]) : sequence;
  };
  return slots_of(params, x, column(0), column(kTable ? resumed_column(params, x) : 0), tokens);
}

// Whether an empty sequence must leave its slot alone, because a real one or an earlier empty one names it too.
DEVICE bool gives_way(const Params& params, int sequence, int slot) {
  bool is_alone = true;
#pragma unroll 1
  for (int other = lane(); other < params.sequences; other += 32) {
    const Slots named = slots_at(params, other, fetch_scalars(params, other), offsets_of(params, other));
    is_alone &=
        !(named.is_named && (named.source == slot || named.target == slot) && (!named.stays || other < sequence));
  }
  return !__all_sync(kFullMask, is_alone);
}

DEVICE Sequence locate(const Params& params, const Place& place, const Indices& x, const Span& span,
                       bool has_bad_parents) {
  const int accepted = x.count(), length = span.end - span.start, resumed = resumed_column(params, x);
  const int column = kHas<Slot> ? clamp_index(x.columns[0]) : place.sequence;
  const int home = kTable ? shfl(column, 0) : column;
  const int listed = kTable ? shfl(resumed >= 32 ? clamp_index(x.columns[1]) : column, resumed) : column;
  auto [slot, target, is_named, stays, faults] = slots_of(params, x, home, listed, span);
  is_named &= place.sequence < params.sequences;
  if (is_named && stays && (kReadsRecords || !x.has_state)) is_named = !gives_way(params, place.sequence, slot);
  const bool has_slots = is_named & !faults, resumes = has_slots & x.has_state;
  faults = first_of(faults, !span.in_range, kOffsets);
  faults = first_of(faults, kVerify && length > params.longest_sequence, kTooLong);
  if (kTree) faults = first_of(faults, has_bad_parents, kParents);

  const bool live = is_named & !faults;
  const bool stores = !kVerify & has_slots & (target >= params.first_live_slot) & !(stays & x.has_state);
  const int start = live ? span.start : span.end;
  // Without a pool the target is fresh memory, so even a sequence with bad offsets passes its state on.
  if (!stores | (params.pooled & !live)) target = -1;
  const int source = resumes ? slot : -1, history = resumes && kRolling ? home : source;
  const int offset = kRolling ? accepted - 1 : 0;
  if (!is_named | span.is_empty) faults = 0;
  return {span.first, start, span.end - start, live, faults, home, source, target, history, offset, target, 0, -1};
}

// Where the state after a token is saved. `slot` indexes a pool or a side buffer, and is -1 if nothing is saved.
struct SnapshotIndex { int slot, column; };

DEVICE SnapshotIndex snapshot_index(const Params& params, const Place& place, const Sequence& seq, int t,
                                    SnapshotSlot listed) {
  const int column = params.newest_first ? seq.length - 1 - t : t;
  const int at = kHas<SnapshotSlot> ? clamp_index(listed) : place.sequence;
  const bool is_live = at >= params.first_snapshot_slot && at < params.snapshot_slot_count;
  return {is_live && column < params.snapshot_columns ? at : -1, column};
}
