// Spare warps compare the slots that rows name, while the others work. `sharing.py` explains the uses.
#pragma once

#include "locate.cuh"

constexpr int kMostShares = 32;
enum { kSource, kTarget, kSaved };

// The slot is -1 for none, and below that for a row of a side buffer.
struct Use { int row, place, slot; bool is_empty, is_outside; };

DEVICE Use use_at(const Params& params, int tile) {
  const int index = 32 * tile + lane(), row = index % params.rows, place = index / params.rows;
  if (place >= params.uses) return {row, place, -1};
  const Indices x = fetch_scalars(params, row);
  const Offsets tokens = offsets_of(params, row);
  const int length = tokens.end - tokens.start;
  const Slots named = slots_at(params, row, x, tokens);
  const bool is_live =
      named.is_named && !named.stays && !named.faults && tokens.in_range && length <= params.longest_row;
  const bool stores = is_live && named.target >= params.first_live_slot && (!kVerify || kJournal);
  const bool loads = is_live && x.has_state && (stores || !tokens.is_empty);

  Use use = {row, place, -1, tokens.is_empty};
  if (place == kSource && loads) use.slot = named.source;
  if (place == kTarget && stores) use.slot = named.target;
  if (kHas<SnapshotSlot> && place >= kSaved && is_live && place - kSaved < length) {
    const int saved = narrow_index(params.snapshot_slots[params.snapshot_slot_strides(row, place - kSaved)]);
    use.is_outside = saved >= params.snapshot_slot_count;
    if (saved >= params.first_snapshot_slot && !use.is_outside) use.slot = kTable ? saved : -2 - saved;
  }
  return use;
}

// Compares one tile's writes with a share of all uses.
DEVICE void find_shared_slots(const Params& params, const Place& place) {
  const int block = ((place.row - params.first_spare_row) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int worker = block * kWarps + place.warp;
  const int tiles = (params.rows * params.uses + 31) / 32, shares = min(tiles, kMostShares);
  if (worker >= tiles * shares) return;
  const Use own = use_at(params, worker / shares);
  const bool writes = own.slot != -1 && own.place != kSource;
  if (__all_sync(kFullMask, !writes && !own.is_outside)) return;

  bool clashes = false;
#pragma unroll 1
  for (int tile = worker % shares; tile < tiles; tile += shares) {
    const Use other = use_at(params, tile);
#pragma unroll 1
    for (int i = 0; i < 32; ++i) {
      const bool matches = writes & (shfl(other.slot, i) == own.slot);
      const int row = shfl(other.row, i), at = shfl(other.place, i);
      const bool both_are_empty = own.is_empty & shfl(int(other.is_empty), i);
      // A row may write the slot that it resumes from.
      clashes |= matches && (row == own.row ? at != own.place && at != kSource : !both_are_empty);
    }
  }
  report(params, own.is_outside * kSavedSlot | clashes * kSharedSlot, own.row);
}
