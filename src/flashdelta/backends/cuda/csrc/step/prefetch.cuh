// Sends states and cursors on their way to the L2 before they are loaded. A wrong guess costs only bandwidth.
#pragma once

#include "cursor.cuh"

// The warp of the gates has the least to wait for.
DEVICE bool is_prefetcher() { return threadIdx.x == 32 * 3; }

DEVICE void prefetch_state(const Params& params, const Place& place, int slot) {
  constexpr int kEntries = kValueDim * kKeyDim / kCtasPerHead;
  if (!kBulkPrefetch || !kAlignedStates || !params.source || u32(slot) >= params.slot_count) return;
  cp_async_bulk_prefetch_l2(params.source + params.source_strides(slot, place.head) + place.cta * kEntries,
                            kEntries * sizeof(Source));
}

DEVICE void prefetch_marks(const Params& params, const Place& place, int slot) {
  if (kJournal && u32(slot) < params.slot_count) prefetch_l2(marks_of(params, place, slot));
}

// That which a sequence resumes from, unless the previous kernel has yet to change its indices.
DEVICE int likely_slot(const Params& params, int sequence) {
  int column = 0;
  if constexpr (kTable && kHas<Accepted>) column = ld_volatile(params.accepted + params.accepted_strides(sequence)) - 1;
  if (kTable && u32(column) >= params.table_width) return -1;
  if constexpr (kHas<Slot>) return ld_volatile(params.slots + params.slots_strides(sequence, column));
  else return sequence;
}

// While the previous kernel still runs.
DEVICE void prefetch_early(const Params& params, const Place& place) {
  const bool is_early = place.sequence < params.early_sequences;
  const bool is_first_wave = kJournal && place.sequence < min(2 * params.half_wave, params.sequences);
  if (!kEarlyLaunch || !is_prefetcher() || !(is_early || is_first_wave)) return;
  const int slot = likely_slot(params, place.sequence);
  if (is_early) prefetch_state(params, place, slot);
  prefetch_marks(params, place, slot);
}

// Of the sequence whose CTA starts when this one is half done. Its cursor is the second of three dependent loads, and
// blocks leave the memory idle for long enough to bring its state too.
DEVICE int upcoming_slot(const Params& params, const Place& place) {
  const int sequence = place.sequence + params.half_wave;
  return (kJournal || kBlocked) && is_prefetcher() && sequence < params.sequences ? likely_slot(params, sequence) : -1;
}
