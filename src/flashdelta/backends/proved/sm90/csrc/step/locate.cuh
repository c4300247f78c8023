// What one row reads and writes, worked out from indices that are not trusted. `locate.py` has the same rules.
#pragma once

#include "params.cuh"

// Slots are -1 where there is nothing to read or write.
struct Row {
  int first, start, length;  // tokens from `first` to `start` are padding
  bool live;
  int home;  // the slot of its journal or its rolling history
  int source, target;
  int history, history_offset;  // where the inputs before it are
  u64 path;                     // a bit for each of the journal's records that the state lacks
  int first_record;             // where its own tokens are recorded, or -1
};

struct Span { int first, start, end; bool valid; };

// A value that does not fit an int becomes one that is out of every range.
template <class T> DEVICE int narrow_index(T index) {
  return index == int(index) ? int(index) : index < 0 ? -1 : 0x7fffffff;
}

// Rows' spans [first, end) partition the tokens whatever the offsets hold. One more row takes the trailing padding.
DEVICE Span span_of(const Params& params, int row) {
  if (kOneToken) return {row, row, row + 1, true};
  if (!kHas<Offset>) return {row * params.row_length, row * params.row_length, (row + 1) * params.row_length, true};
  const auto offsets = [&](int index) {
    const Offset start = params.cu_seqlens[params.offset_strides(min(index, params.rows))];
    const Offset end = params.cu_seqlens[params.offset_strides(min(index + 1, params.rows))];
    const bool in_range = (index < params.rows) & (0 <= start) & (start <= end) & (end <= params.tokens);
    return Span{0, in_range ? int(start) : 0, in_range ? int(end) : 0, in_range};
  };
  const auto earlier_end = [&](int index) { return offsets(index).end * (index < row); };
  const Span own = offsets(row);
  int first = max(earlier_end(lane()), earlier_end(32 + lane()));
#pragma unroll 1
  for (int block = 64; block < row; block += 64)
    first = max(first, max(earlier_end(block + lane()), earlier_end(block + 32 + lane())));
  first = __reduce_max_sync(kAllLanes, first);
  return {first, own.start, row == params.rows ? params.tokens : max(first, own.end), own.valid && own.start >= first};
}

// A row's indices as they were loaded. Lanes hold a whole row of a slot table, so no load waits for `accepted`.
struct Indices {
  Slot columns[2];
  WriteSlot write_slot;
  Accepted accepted;
  bool has_state = true;
};

DEVICE Indices fetch_indices(const Params& params, const Place& place) {
  Indices x = {};
  if (kHas<Offset> && place.row == params.rows) return x;
#pragma unroll
  for (int half = 0; kHas<Slot> && half < 1 + kTable; ++half)
    x.columns[half] =
        params.slots[params.slot_strides(place.row, kTable ? min(32 * half + lane(), params.table_width - 1) : 0)];
  if (kHas<WriteSlot>) x.write_slot = params.write_slots[params.write_slot_strides(place.row)];
  if (kHas<Accepted>) x.accepted = params.accepted[params.accepted_strides(place.row)];
  if (params.has_state) x.has_state = params.has_state[params.has_state_strides(place.row)];
  return x;
}

DEVICE i64* marks_of(const Params& params, const Place& place, u32 slot) {
  return params.marks + (u64(slot) * params.heads + place.head) * (1 + params.capacity);
}

DEVICE Row locate(const Params& params, const Place& place, const Indices& x, const Span& span) {
  auto [first, start, end, valid] = span;
  const int accepted = kHas<Accepted> ? narrow_index(x.accepted) : kTable;
  const int column = kHas<Slot> ? narrow_index(x.columns[0]) : place.row;
  const int home = kTable ? from_lane(column, 0) : column;
  const int slot = kTable ? from_lane(accepted > 32 ? narrow_index(x.columns[1]) : column, accepted - 1) : column;
  int target = kHas<WriteSlot> ? narrow_index(x.write_slot) : home;

  const auto is_live = [&](int slot) { return (slot >= params.first_live_slot) & (slot < params.slot_count); };
  bool ok =
      (place.row < params.rows) & is_live(slot) & (!kTable | ((accepted >= 1) & (accepted <= params.table_width)));
  ok &= (!kRolling | is_live(home)) & (kVerify | (target < params.slot_count));
  const bool resumes = ok & x.has_state;
  valid &= !kVerify | (end - start <= params.longest_row);

  u64 path = 0;
  int first_record = -1;
  bool stores = !kVerify && ok && target >= params.first_live_slot;
  if constexpr (kJournal) {
    const i64* marks = marks_of(params, place, resumes ? home : 0);
    const int pending = resumes ? marks[0] : 0;
    const u64 lineage = resumes && accepted > 0 && accepted <= int(params.capacity) ? marks[accepted] : 0;
    valid &= (pending >= 0) | ((accepted >= 0) & (accepted <= -pending));
    path = pending < 0 ? lineage : (u64(1) << pending) - 1;
    stores = !resumes | (kVerify ? path != 0 : (pending < 0) | (pending + end - start >= int(params.capacity)));
    first_record = kVerify ? 0 : stores ? -1 : pending;
  }

  const bool live = ok & valid;
  if (!live) start = end;
  // Without a pool the target is fresh memory, so even a row with bad offsets passes its state on.
  if (!stores | (params.pooled & !live)) target = -1;
  const int source = resumes ? slot : -1, history = resumes && kRolling ? home : source;
  const int offset = kRolling ? accepted - 1 : 0;
  return {first, start, end - start, live, home, source, target, history, offset, path, first_record};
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
