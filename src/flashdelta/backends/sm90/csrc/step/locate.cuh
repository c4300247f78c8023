// What one row reads and writes, worked out from indices that are not trusted. `locate.py` has the same rules.
#pragma once

#include "params.cuh"

// Slots are -1 where there is nothing to read or write.
struct Row {
  int first, start, length;  // tokens from `first` to `start` are padding
  bool live;
  int faults;  // what makes it null, unless it is padding
  int home;    // the slot of its journal or its rolling history
  int source, target;
  int history, history_offset;  // where the inputs before it are
  u64 path;                     // a bit for each of the journal's records that the state lacks
  int first_record;             // where its own tokens are recorded, or negative

  // Its journal's marks make it null. Another row that names its slot may change them as they are read, so its blocks
  // might disagree. It therefore runs all the same, with zeros for output and no stores.
  static constexpr int kMuted = -2;
  DEVICE bool is_muted() const { return first_record == kMuted; }
};

// A value that does not fit an int becomes one that is out of every range.
template <class T> DEVICE int narrow_index(T index) {
  return index == int(index) ? int(index) : index < 0 ? -1 : 0x7fffffff;
}

// Offsets that are out of range become zeros.
struct Offsets { int start, end; bool in_range, is_empty; };

DEVICE Offsets offsets_of(const Params& params, int row) {
  if (kOneToken) return {row, row + 1, true, false};
  if (!kHas<Offset>) return {row * params.row_length, (row + 1) * params.row_length, true, false};
  const Offset start = params.cu_seqlens[params.offset_strides(min(row, params.rows))];
  const Offset end = params.cu_seqlens[params.offset_strides(min(row + 1, params.rows))];
  const bool in_range = (row < params.rows) & (0 <= start) & (start <= end) & (end <= params.tokens);
  return {in_range ? int(start) : 0, in_range ? int(end) : 0, in_range, start == end};
}

// Rows' spans [first, end) partition the tokens whatever the offsets hold. One more row takes the trailing padding.
struct Span : Offsets { int first; };

DEVICE Span span_of(const Params& params, int row) {
  const Offsets own = offsets_of(params, row);
  if (kOneToken || !kHas<Offset>) return {own, own.start};
  const auto earlier_end = [&](int index) { return offsets_of(params, index).end * (index < row); };
  int first = max(earlier_end(lane()), earlier_end(32 + lane()));
#pragma unroll 1
  for (int block = 64; block < row; block += 64)
    first = max(first, max(earlier_end(block + lane()), earlier_end(block + 32 + lane())));
  first = __reduce_max_sync(kFullMask, first);
  const int end = row == params.rows ? params.tokens : max(first, own.end);
  return {{own.start, end, own.in_range && own.start >= first, own.is_empty}, first};
}

// A row's indices as they were loaded. Lanes hold a whole row of a slot table, so no load waits for `accepted`.
struct Indices {
  Slot columns[2];
  WriteSlot write_slot;
  Accepted accepted;
  bool has_state = true;

  DEVICE int count() const { return kHas<Accepted> ? narrow_index(accepted) : kTable; }
};

DEVICE Indices fetch_scalars(const Params& params, int row) {
  Indices x = {};
  if (kHas<WriteSlot>) x.write_slot = params.write_slots[params.write_slot_strides(row)];
  if (kHas<Accepted>) x.accepted = params.accepted[params.accepted_strides(row)];
  if (params.has_state) x.has_state = params.has_state[params.has_state_strides(row)];
  return x;
}

DEVICE Indices fetch_indices(const Params& params, const Place& place) {
  if (kHas<Offset> && place.row == params.rows) return {};
  Indices x = fetch_scalars(params, place.row);
#pragma unroll
  for (int half = 0; kHas<Slot> && half < 1 + kTable; ++half)
    x.columns[half] =
        params.slots[params.slot_strides(place.row, kTable ? min(32 * half + lane(), params.table_width - 1) : 0)];
  return x;
}

// With a bad count, the first column says whether the row is padding.
DEVICE int resumed_column(const Params& params, const Indices& x) {
  return u32(x.count()) - 1 < params.table_width ? x.count() - 1 : 0;
}

struct Slots {
  int source, target;
  bool is_named;  // it is not padding
  bool stays;     // it is empty and names one slot, which as padding it may share
  int faults;
};

DEVICE Slots slots_of(const Params& params, const Indices& x, int home, int source, const Offsets& tokens) {
  const int target = kHas<WriteSlot> ? narrow_index(x.write_slot) : home;
  const int least = kRolling ? min(source, home) : source, most = kRolling ? max(source, home) : source;
  const bool stays = tokens.is_empty & bool(params.pooled) & (least == target) & (most == target);
  int faults = (most >= params.slot_count) * kSlot;
  faults |= (!kVerify & (target >= params.slot_count)) * (kHas<WriteSlot> ? kWriteSlot : kSlot);
  faults |= (kTable & (u32(x.count()) - 1 >= params.table_width)) * kAccepted;
  return {source, target, least >= params.first_live_slot, stays, faults};
}

// Of any row, which may differ from lane to lane.
DEVICE Slots slots_at(const Params& params, int row, const Indices& x, const Offsets& tokens) {
  const auto column = [&](int at) {
    return kHas<Slot> ? narrow_index(params.slots[params.slot_strides(row, at)]) : row;
  };
  return slots_of(params, x, column(0), column(kTable ? resumed_column(params, x) : 0), tokens);
}

// Whether an empty row leaves its slot to a real row, or an earlier empty one, that names it too.
DEVICE bool gives_way(const Params& params, int row, int slot) {
  bool is_alone = true;
#pragma unroll 1
  for (int other = lane(); other < params.rows; other += 32) {
    const Slots named = slots_at(params, other, fetch_scalars(params, other), offsets_of(params, other));
    is_alone &= !(named.is_named && (named.source == slot || named.target == slot) && (!named.stays || other < row));
  }
  return !__all_sync(kFullMask, is_alone);
}

DEVICE i64* marks_of(const Params& params, const Place& place, u32 slot) {
  return params.marks + (u64(slot) * params.heads + place.head) * (1 + params.capacity);
}

DEVICE Row locate(const Params& params, const Place& place, const Indices& x, const Span& span) {
  const int accepted = x.count(), length = span.end - span.start, resumed = resumed_column(params, x);
  const int column = kHas<Slot> ? narrow_index(x.columns[0]) : place.row;
  const int home = kTable ? shfl(column, 0) : column;
  const int listed = kTable ? shfl(resumed >= 32 ? narrow_index(x.columns[1]) : column, resumed) : column;
  auto [slot, target, is_named, stays, faults] = slots_of(params, x, home, listed, span);
  is_named &= place.row < params.rows;
  if (is_named && stays && (kJournal || !x.has_state)) is_named = !gives_way(params, place.row, slot);
  const bool has_slots = is_named & !faults, resumes = has_slots & x.has_state;
  faults |= !span.in_range ? kOffsets : (kVerify & (length > params.longest_row)) * kTooLong;

  const bool live = is_named & !faults;
  bool is_muted = false;
  u64 path = 0;
  int first_record = -1;
  bool stores = !kVerify & has_slots & (target >= params.first_live_slot) & !(stays & x.has_state);
  if constexpr (kJournal) {
    const i64* marks = marks_of(params, place, resumes ? home : 0);
    const int pending = resumes ? marks[0] : 0;
    const u64 lineage = resumes && accepted > 0 && accepted <= int(params.capacity) ? marks[accepted] : 0;
    is_muted = (pending < 0) & (!kHas<Accepted> | (accepted < 0) | (accepted > -pending));
    faults |= is_muted * (kHas<Accepted> ? kAccepted : (length > 0) * kPendingDrafts);  // a commit leaves them pending
    path = is_muted ? 0 : pending < 0 ? lineage : (u64(1) << pending) - 1;
    stores = !resumes | (kVerify ? path != 0 : (pending < 0) | (pending + length >= int(params.capacity)));
    first_record = is_muted ? Row::kMuted : kVerify ? 0 : stores ? -1 : pending;
  }

  const int start = live ? span.start : span.end;
  // Without a pool the target is fresh memory, so even a row with bad offsets passes its state on.
  if (!stores | is_muted | (params.pooled & !live)) target = -1;
  const int source = resumes ? slot : -1, history = resumes && kRolling ? home : source;
  const int offset = kRolling ? accepted - 1 : 0;
  if (!is_named | span.is_empty) faults = 0;
  return {span.first, start, span.end - start, live, faults, home, source, target, history, offset, path, first_record};
}

// The slot or buffer row, or else -1, and the column that take what is saved after a step.
struct SnapshotPlace { int place, column; };

DEVICE SnapshotPlace snapshot_place(const Params& params, const Place& place, const Row& row, int step,
                                    SnapshotSlot listed) {
  const int column = params.newest_first ? row.length - 1 - step : step;
  const int at = kHas<SnapshotSlot> ? narrow_index(listed) : place.row;
  const bool is_live = at >= params.first_snapshot_slot && at < params.snapshot_slot_count;
  return {is_live && column < params.snapshot_columns ? at : -1, column};
}
