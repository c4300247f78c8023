// What a sequence reads and writes, from indices that are not trusted. `triton/locate.py` has the same rules.
#pragma once

#include "../sharing.cuh"
#include "params.cuh"

// One sequence's indices, each checked on its own.
struct Named {
  Offsets tokens;
  int source, target;
  int history, history_offset;
  bool has_state, is_draft;
  bool is_named;  // it is not padding
  bool stays;     // it is empty and names a single slot, so it may be padding that repeats another's slot
  int faults;
};

DEVICE Offsets offsets_of(const Params& params, int sequence) {
  if (!kHas<Offset>) return {sequence * params.sequence_length, (sequence + 1) * params.sequence_length, true, false};
  const Offset start = params.cu_seqlens[params.cu_seqlens_strides(sequence)];
  const Offset end = params.cu_seqlens[params.cu_seqlens_strides(sequence + 1)];
  const bool in_range = 0 <= start && start <= end && end <= params.tokens;
  return {in_range ? int(start) : 0, in_range ? int(end) : 0, in_range, start == end};
}

DEVICE Named named_by(const Params& params, int sequence) {
  const auto column = [&](int at) {
    return kHas<Slot> ? clamp_index(params.slots[params.slots_strides(sequence, at)]) : sequence;
  };
  // With a bad count, a table's first column says whether the sequence is padding.
  const u32 listed = kHas<Accepted> ? u32(clamp_index(params.accepted[params.accepted_strides(sequence)])) - 1 : 0;
  const int resumed = kTable && listed < params.table_width ? listed : 0;
  const int home = column(0), source = column(resumed), history = kRolling ? home : source;
  const int target = kHas<WriteSlot> ? clamp_index(params.write_slots[params.write_slots_strides(sequence)]) : home;
  const bool has_state = !params.has_state || params.has_state[params.has_state_strides(sequence)];
  const Offsets tokens = offsets_of(params, sequence);
  const bool stays = tokens.is_empty && params.pooled && source == target;
  const bool is_draft =
      params.is_draft && tokens.end > tokens.start && params.is_draft[params.is_draft_strides(sequence)];
  int faults = first_of(0, listed != resumed, kAccepted);
  faults = first_of(faults, max(source, history) >= params.slot_count, kSlot);
  faults = first_of(faults, !is_draft && target >= params.slot_count, kHas<WriteSlot> ? kWriteSlot : kSlot);
  const bool is_named = min(source, history) >= params.first_live_slot;
  return {tokens, source, target, history, kRolling ? resumed : 0, has_state, is_draft, is_named, stays, faults};
}

// Whether an empty sequence must leave its slot alone, because a real one or an earlier empty one names it too.
DEVICE bool gives_way(const Params& params, int sequence, int slot) {
#pragma unroll 1
  for (int other = 0; other < params.sequences; ++other) {
    const Named x = named_by(params, other);
    if (x.is_named && (x.source == slot || x.target == slot) && (!x.stays || other < sequence)) return true;
  }
  return false;
}

// `claimed` is the end of the tokens of the sequences before it. Its own from there to its start are padding.
DEVICE Sequence locate(const Params& params, int sequence, const Named& x, int claimed) {
  const bool is_named = x.is_named && !(x.stays && !x.has_state && gives_way(params, sequence, x.source));
  const bool has_slots = is_named && !x.faults;
  const int faults = first_of(x.faults, !x.tokens.in_range || x.tokens.start < claimed, kOffsets);
  if (is_named && !x.tokens.is_empty) report(params, faults, sequence);

  const bool is_live = is_named && !faults;
  const int end = max(claimed, x.tokens.end), start = is_live ? x.tokens.start : end;
  // Without a pool the target is fresh memory, so even a sequence with bad offsets passes its state on.
  const bool stores = (params.pooled ? is_live : has_slots) && x.target >= params.first_live_slot;
  const bool is_idle = x.stays && x.has_state;
  const int source = has_slots && x.has_state ? x.source : -1, target = stores && !is_idle ? x.target : -1;
  return {sequence, start, end - start, source, target, x.history, x.history_offset};
}

// The tokens after which a column's checkpoint is due, or 0.
DEVICE int checkpoint_position(const Params& params, int sequence, int column) {
  i64 position = i64(column + 1) * params.snapshot_every;
  if (kHas<Position>) position = params.snapshot_positions[params.snapshot_positions_strides(sequence, column)];
  return position > 0 && position <= params.tokens ? position : 0;
}

// `triton/claims.py` has the same rules.
DEVICE Route route_of(const Params& params, int sequence, const Named& x, int claimed) {
  if (x.tokens.start < claimed) return kOwn;
  if (x.is_draft) return kVerifyRoute;
  if (!params.hands_over_decodes || x.tokens.end - x.tokens.start != 1) return kOwn;
#pragma unroll 1
  for (int column = 0; kHas<Position> && column < params.snapshot_columns; ++column)
    if (checkpoint_position(params, sequence, column) == 1) return kOwn;
  return kDecodeRoute;
}

DEVICE int checkpoint_slot(const Params& params, int sequence, int column) {
  return clamp_index(params.snapshot_slots[params.snapshot_slots_strides(sequence, column)]);
}

struct Checkpoint { int position = 0x7fffffff, slot = -1; };

// A sequence's first checkpoint after so many tokens. The last column to name a position gets it. A warp calls this.
DEVICE Checkpoint next_checkpoint(const Params& params, int sequence, int after) {
  if constexpr (!kSnapshots) return {};
  int position = Checkpoint().position, column = kHas<Position> ? 0 : after / params.snapshot_every;
  if constexpr (kHas<Position>) {
#pragma unroll 1
    for (int own = lane(); own < params.snapshot_columns; own += 32) {
      const int listed = checkpoint_position(params, sequence, own);
      if (listed > after && listed <= position) position = listed, column = own;
    }
    const int earliest = __reduce_min_sync(kFullMask, position);
    column = __reduce_max_sync(kFullMask, position == earliest ? column : 0), position = earliest;
  } else if (column < params.snapshot_columns) {
    if (const int due = checkpoint_position(params, sequence, column)) position = due;
  }
  if (position == Checkpoint().position) return {};
  const int slot = checkpoint_slot(params, sequence, column);
  return {position, slot >= params.first_snapshot_slot && slot < params.snapshot_slot_count ? slot : -1};
}

DEVICE Use use_of(const Params& params, int sequence, int role) {
  const Named x = named_by(params, sequence);
  const int length = x.tokens.end - x.tokens.start, column = role - kSaved;
  const bool fits = !x.is_draft || length <= params.longest_draft;
  const bool is_live = x.is_named && !x.stays && !x.faults && x.tokens.in_range && fits;
  const bool stores = is_live && x.target >= params.first_live_slot && !(kTable && x.is_draft);
  Use use = {sequence, role, -1, x.tokens.is_empty, x.is_draft};
  if (role == kSource && is_live && x.has_state && (stores || !x.tokens.is_empty)) use.slot = x.source;
  if (role == kTarget && stores) use.slot = x.target;
  if (!is_live || column < 0) return use;
  if (kTable && x.is_draft && column < length) {
    const int saved = clamp_index(params.slots[params.slots_strides(sequence, column)]);
    use.is_outside = saved >= params.slot_count;
    if (saved >= params.first_live_slot && !use.is_outside) use.slot = saved;
  } else if (kSnapshots && !x.is_draft && column < params.snapshot_columns) {
    const int position = checkpoint_position(params, sequence, column);
    if (position == 0 || position > length) return use;
    const int saved = checkpoint_slot(params, sequence, column);
    const bool is_own_pool = static_cast<const void*>(params.snapshots) == params.target;
    use.is_outside = saved >= params.snapshot_slot_count;
    if (saved >= params.first_snapshot_slot && !use.is_outside) use.slot = is_own_pool ? saved : -2 - saved;
  }
  return use;
}
