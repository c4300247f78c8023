// Spare warps compare the slots that sequences name, while the others work. `triton/sharing.py` explains the uses.
#pragma once

#include "faults.cuh"

constexpr int kMostWorkersPerTile = 32;
enum { kSource, kTarget, kSaved };

// One slot that a sequence names. It is -1 for none, and -2 - i for index i of a side buffer or another pool.
struct Use {
  int sequence, role, slot;
  bool is_empty, saves_over_source, is_outside;
};

// Each warp compares the writes among one tile of 32 uses with some of the other tiles. A sequence may write the slot
// that it resumes from, and a verify may save a state there too.
template <class Params, class F>
DEVICE void find_shared_slots(const Params& params, int worker, F use_of) {
  const int uses = params.sequences * params.uses, tiles = (uses + 31) / 32;
  const int workers_per_tile = min(tiles, kMostWorkersPerTile);
  if (worker >= tiles * workers_per_tile) return;
  const auto use_at = [&](int tile) {
    const int index = 32 * tile + lane(), sequence = index % params.sequences, role = index / params.sequences;
    return role < params.uses ? use_of(sequence, role) : Use{sequence, role, -1};
  };
  const Use own = use_at(worker / workers_per_tile);
  const bool writes = own.slot != -1 && own.role != kSource;
  if (__all_sync(kFullMask, !writes && !own.is_outside)) return;

  bool clashes = false;
#pragma unroll 1
  for (int tile = worker % workers_per_tile; tile < tiles; tile += workers_per_tile) {
    const Use other = use_at(tile);
#pragma unroll 1
    for (int i = min(uses - 32 * tile, 32) - 1; i >= 0; --i) {
      const bool matches = writes & (shfl(other.slot, i) == own.slot);
      const int sequence = shfl(other.sequence, i), role = shfl(other.role, i);
      const bool both_are_empty = own.is_empty & shfl(int(other.is_empty), i);
      const bool is_allowed = role == own.role || (role == kSource && (own.saves_over_source || own.role == kTarget));
      clashes |= matches && (sequence == own.sequence ? !is_allowed : !both_are_empty);
    }
  }
  report(params, own.is_outside ? kSavedSlot : clashes ? kSharedSlot : 0, own.sequence);
}
