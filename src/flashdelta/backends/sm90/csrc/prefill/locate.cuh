// What a sequence reads and writes, from indices that are not trusted. `triton/locate.py` has the same rules.
#pragma once

#include "../sharing.cuh"
#include "params.cuh"

// One sequence's indices, each checked on its own.
struct Named {
  Offsets tokens;
  int source, target;
  bool has_state;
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
  const int source = kHas<Slot> ? clamp_index(params.slots[params.slots_strides(sequence)]) : sequence;
  const int target = kHas<WriteSlot> ? clamp_index(params.write_slots[params.write_slots_strides(sequence)]) : source;
  const bool has_state = !params.has_state || params.has_state[params.has_state_strides(sequence)];
  const Offsets tokens = offsets_of(params, sequence);
  const bool stays = tokens.is_empty && params.pooled && source == target;
  const int faults = first_of(first_of(0, source >= params.slot_count, kSlot), target >= params.slot_count, kWriteSlot);
  return {tokens, source, target, has_state, source >= params.first_live_slot, stays, faults};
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
  return {sequence, start, end - start, has_slots && x.has_state ? x.source : -1, stores && !is_idle ? x.target : -1};
}

// The tokens after which a column's checkpoint is due, or 0.
DEVICE int checkpoint_position(const Params& params, int sequence, int column) {
  i64 position = i64(column + 1) * params.snapshot_every;
  if (kHas<Position>) position = params.snapshot_positions[params.snapshot_positions_strides(sequence, column)];
  return position > 0 && position <= params.tokens ? position : 0;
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
  const bool is_live = x.is_named && !x.stays && !x.faults && x.tokens.in_range;
  const bool stores = is_live && x.target >= params.first_live_slot;
  Use use = {sequence, role, -1, x.tokens.is_empty};
  if (role == kSource && is_live && x.has_state && (stores || !x.tokens.is_empty)) use.slot = x.source;
  if (role == kTarget && stores) use.slot = x.target;
  if (kSnapshots && role >= kSaved && is_live) {
    const int position = checkpoint_position(params, sequence, role - kSaved);
    if (position == 0 || position > x.tokens.end - x.tokens.start) return use;
    const int saved = checkpoint_slot(params, sequence, role - kSaved);
    const bool is_own_pool = static_cast<const void*>(params.snapshots) == params.target;
    use.is_outside = saved >= params.snapshot_slot_count;
    if (saved >= params.first_snapshot_slot && !use.is_outside) use.slot = is_own_pool ? saved : -2 - saved;
  }
  return use;
}
