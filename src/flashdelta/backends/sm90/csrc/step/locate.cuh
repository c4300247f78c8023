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

// Rows' spans [first, end) partition the tokens whatever the offsets hold. One more row takes the trailing padding.
DEVICE Span span_of(const Params& params, int row) {
  if (kOneToken) return {row, row, row + (row < params.rows), row < params.rows};
  if (!params.cu_seqlens) {
    const int start = min(row, params.rows) * params.row_length;
    return {start, start, min(row + 1, params.rows) * params.row_length, row < params.rows};
  }
  const auto offsets = [&](int index) {
    const int start = params.offsets_layout(params.cu_seqlens, min(index, params.rows));
    const int end = params.offsets_layout(params.cu_seqlens, min(index + 1, params.rows));
    const bool in_range = index < params.rows && 0 <= start && start <= end && end <= params.tokens;
    return Span{0, in_range ? start : 0, in_range ? end : 0, in_range};
  };
  const Span own = offsets(row);
  int first = 0;
#pragma unroll 2
  for (int earlier = lane(); earlier < row; earlier += 32) first = max(first, offsets(earlier).end);
  first = __reduce_max_sync(kAllLanes, first);
  return {first, own.start, row == params.rows ? params.tokens : max(first, own.end), own.valid && own.start >= first};
}

DEVICE i64* marks_of(const Params& params, const Place& place, int slot) {
  return params.marks + (i64(slot) * params.heads + place.head) * (1 + params.capacity);
}

DEVICE Row locate(const Params& params, const Place& place) {
  // Lanes fetch a whole row of the slot table, so that no load of an index has to wait for another.
  const int index = min(place.row, params.rows - 1), width = params.table_width;
  int columns[2] = {index, index}, accepted = width > 0, target = 0;
  bool resumes = true, ok = place.row < params.rows;
  if (ok) {
    if (params.slots) columns[0] = params.slots_layout(params.slots, index, lane() < width ? lane() : 0);
    if (32 + lane() < width) columns[1] = params.slots_layout(params.slots, index, 32 + lane());
    if (params.accepted) accepted = params.accepted_layout(params.accepted, index);
    if (params.write_slots) target = params.write_slots_layout(params.write_slots, index);
    if (params.has_state) resumes = params.has_state[index * params.has_state_stride];
  }
  auto [first, start, end, valid] = span_of(params, place.row);

  const auto is_live = [&](int slot) { return slot >= params.first_live_slot && slot < params.slot_count; };
  const int home = from_lane(columns[0], 0);
  const int slot = width ? from_lane(accepted > 32 ? columns[1] : columns[0], accepted - 1) : home;
  if (!params.write_slots) target = home;
  ok &= is_live(slot) & (!width | ((accepted >= 1) & (accepted <= width)));
  ok &= (!params.rolling | is_live(home)) & (kVerify | (target < params.slot_count));
  resumes &= ok;
  valid &= !kVerify | (end - start <= params.longest_row);

  u64 path = 0;
  int first_record = -1;
  bool stores = !kVerify && ok && target >= params.first_live_slot;
  if constexpr (kJournal) {
    const i64* marks = marks_of(params, place, resumes ? home : 0);
    const int pending = resumes ? marks[0] : 0;
    const u64 lineage = resumes && accepted > 0 && accepted <= params.capacity ? marks[accepted] : 0;
    valid &= (pending >= 0) | ((accepted >= 0) & (accepted <= -pending));
    path = pending < 0 ? lineage : (u64(1) << pending) - 1;
    stores = !resumes | (kVerify ? path != 0 : (pending < 0) | (pending + end - start >= params.capacity));
    first_record = kVerify ? 0 : stores ? -1 : pending;
  }

  const bool live = ok & valid;
  if (!live) start = end;
  // Without a pool the target is fresh memory, so even a row with bad offsets passes its state on.
  if (!stores | (params.pooled & !live)) target = -1;
  const int source = resumes ? slot : -1, history = resumes && params.rolling ? home : source;
  return {first, start, end - start, live, home, source, target, history, params.rolling ? accepted - 1 : 0, path, first_record};
}

// The slot or buffer row, or else -1, and the column that take what is saved after a step.
struct SnapshotPlace { int place, column; };

DEVICE SnapshotPlace snapshot_place(const Params& params, const Place& place, const Row& row, int step) {
  const int column = params.newest_first ? row.length - 1 - step : step;
  const int at = params.snapshot_slots ? params.snapshot_slots_layout(params.snapshot_slots, place.row, step) : place.row;
  const bool is_saved = at >= params.first_snapshot_slot && at < params.snapshot_slot_count && column < params.snapshot_columns;
  return {is_saved ? at : -1, column};
}
