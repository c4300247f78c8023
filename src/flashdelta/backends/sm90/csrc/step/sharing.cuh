// Spare warps compare the slots that sequences name, while the others work. `triton/sharing.py` explains the uses.
#pragma once

#include "locate.cuh"

constexpr int kMostWorkersPerTile = 32;
enum { kSource, kTarget, kSaved };

// One slot that a sequence names. It is -1 for none, and -2 - i for index i of a side buffer.
struct Use {
  int sequence, role, slot;
  bool is_empty, is_outside;
};

DEVICE Use use_at(const Params& params, int tile) {
  const int index = 32 * tile + lane(), sequence = index % params.sequences, role = index / params.sequences;
  if (role >= params.uses) return {sequence, role, -1};
  const Indices x = fetch_scalars(params, sequence);
  const Offsets tokens = offsets_of(params, sequence);
  const int length = tokens.end - tokens.start;
  const Slots named = slots_at(params, sequence, x, tokens);
  const bool is_live =
      named.is_named && !named.stays && !named.faults && tokens.in_range && length <= params.longest_sequence;
  const bool stores = is_live && named.target >= params.first_live_slot && (!kVerify || kJournal);
  const bool loads = is_live && x.has_state && (stores || !tokens.is_empty);

  Use use = {sequence, role, -1, tokens.is_empty};
  if (role == kSource && loads) use.slot = named.source;
  if (role == kTarget && stores) use.slot = named.target;
  if (kHas<SnapshotSlot> && role >= kSaved && is_live && role - kSaved < length) {
    const int saved = clamp_index(params.snapshot_slots[params.snapshot_slots_strides(sequence, role - kSaved)]);
    use.is_outside = saved >= params.snapshot_slot_count;
    if (saved >= params.first_snapshot_slot && !use.is_outside) use.slot = kTable ? saved : -2 - saved;
  }
  return use;
}

// Each warp compares the writes among one tile of 32 uses with some of the other tiles.
DEVICE void find_shared_slots(const Params& params, const Place& place) {
  const int cta = ((place.sequence - params.first_spare_sequence) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int worker = cta * kWarps + place.warp;
  const int tiles = (params.sequences * params.uses + 31) / 32, workers_per_tile = min(tiles, kMostWorkersPerTile);
  if (worker >= tiles * workers_per_tile) return;
  const Use own = use_at(params, worker / workers_per_tile);
  const bool writes = own.slot != -1 && own.role != kSource;
  if (__all_sync(kFullMask, !writes && !own.is_outside)) return;

  bool clashes = false;
#pragma unroll 1
  for (int tile = worker % workers_per_tile; tile < tiles; tile += workers_per_tile) {
    const Use other = use_at(params, tile);
#pragma unroll 1
    for (int i = min(params.sequences * params.uses - 32 * tile, 32) - 1; i >= 0; --i) {
      const bool matches = writes & (shfl(other.slot, i) == own.slot);
      const int sequence = shfl(other.sequence, i), role = shfl(other.role, i);
      const bool both_are_empty = own.is_empty & shfl(int(other.is_empty), i);
      // A sequence may write the slot that it resumes from.
      clashes |= matches && (sequence == own.sequence ? role != own.role && role != kSource : !both_are_empty);
    }
  }
  report(params, own.is_outside ? kSavedSlot : clashes ? kSharedSlot : 0, own.sequence);
}
