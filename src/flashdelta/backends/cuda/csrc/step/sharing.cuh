// The slots that a sequence of a step names, for the search for shared ones.
#pragma once

#include "../sharing.cuh"
#include "locate.cuh"

DEVICE Use use_of(const Params& params, int sequence, int role) {
  const Indices x = fetch_scalars(params, sequence);
  const Offsets tokens = offsets_of(params, sequence);
  const int length = tokens.end - tokens.start;
  const Slots named = slots_at(params, sequence, x, tokens);
  const bool is_live =
      named.is_named && !named.stays && !named.faults && tokens.in_range && length <= params.longest_sequence;
  const bool stores = is_live && named.target >= params.first_live_slot && (!kVerify || kReadsRecords);
  const bool loads = is_live && x.has_state && (stores || !tokens.is_empty);

  Use use = {sequence, role, -1, tokens.is_empty, true};
  if (role == kSource && loads) use.slot = named.source;
  if (role == kTarget && stores) use.slot = named.target;
  if (kHas<SnapshotSlot> && role >= kSaved && is_live && role - kSaved < length) {
    const int saved = clamp_index(params.snapshot_slots[params.snapshot_slots_strides(sequence, role - kSaved)]);
    use.is_outside = saved >= params.snapshot_slot_count;
    if (saved >= params.first_snapshot_slot && !use.is_outside) use.slot = kTable ? saved : -2 - saved;
  }
  if (kRecords && !kJournal && role == kSaved && is_live && length > 0) {  // its ring counts as a saved state
    const int ring =
        kHas<RecordRow> ? clamp_index(params.record_rows[params.record_rows_strides(sequence)]) : named.target;
    if (u32(ring) < params.rings) use.slot = -2 - ring;
  }
  return use;
}

DEVICE void find_shared_slots(const Params& params, const Place& place) {
  const int cta = blockIdx.x - params.first_spare_sequence * params.heads * kCtasPerHead;
  const auto use = [&](int sequence, int role) { return use_of(params, sequence, role); };
  find_shared_slots(params, cta * kWarps + place.warp, use);
}
