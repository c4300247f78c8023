// A journal's records on their way in from and out to device memory. `spec/journal.py` describes the layout.
#pragma once

#include "decay.cuh"
#include "locate.cuh"
#include "shared.cuh"

// A record is a key, an update and a log2 decay. These count floats from its start.
constexpr int kRecordUpdate = kKeyDim;
constexpr int kRecordDecay = kRecordUpdate + kValueDim;
constexpr int kRecordFloats = kRecordDecay + (kChannelDecay ? kKeyDim : 4);

DEVICE float* record_at(const Params& params, const Place& place, const Sequence& seq, int index) {
  return params.records +
         ((u64(u32(seq.home)) * params.heads + place.head) * params.capacity + u32(index)) * kRecordFloats;
}

// Starts to copy the oldest records on a path, takes them off it, and returns their number.
DEVICE int fetch_records(const Params& params, const Place& place, const Sequence& seq, Shared& shared, u64& path) {
  int count = 0;
#pragma unroll 1
  for (; kJournal && path && count < kTileRecords; ++count, path &= path - 1) {
    if (count % kWarps != place.warp) continue;
    const float* stored = record_at(params, place, seq, __ffsll(path) - 1);
    Record& record = shared.records[count];
    fetch_channels(&record.key.own(), stored);
    fetch_channels(&record.update.own(), stored + kRecordUpdate);
    if (kChannelDecay || lane() == 0) fetch_channels(&record.decay.own(), stored + kRecordDecay);
  }
  return count;
}

DEVICE void activate_records(const Place& place, Shared& shared, int count) {
  if (!kJournal) return;
  cp_async_wait_all();
#pragma unroll 1
  for (int index = place.warp; index < count && (kChannelDecay || lane() == 0); index += kWarps) {
    Quad& decay = shared.records[index].decay.own();
    decay = decay.map([](float x) { return encode_decay(x); });
  }
}

// A barrier that also votes on whether records are left, since warps can read different marks if slots clash.
DEVICE bool sync_has_records(u64 path) {
  if constexpr (kJournal) return __syncthreads_or(path != 0);
  __syncthreads();
  return false;
}

// One CTA of a head writes the keys and decays. Each CTA writes the updates of its own rows, in `run_tokens`.
DEVICE void write_records(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                          const TokenTile& tile) {
  if (!kJournal || seq.first_record < 0 || place.cta != kCtasPerHead - 1) return;
#pragma unroll 1
  for (int t = place.warp; t < tile.count; t += kWarps) {
    float* stored = record_at(params, place, seq, seq.first_record + tile.first + t);
    store_channels(stored, shared.tokens[t].key().own());
    if constexpr (kChannelDecay) store_channels(stored + kRecordDecay, shared.tokens[t].log2_decay.own());
    else if (lane() == 0) stored[kRecordDecay] = shared.tokens[t].log2_decay[0];
  }
}

DEVICE void write_marks(const Params& params, const Place& place, const Sequence& seq) {
  if (!kJournal || place.cta > 0 || seq.is_muted()) return;
  i64* marks = marks_of(params, place, seq.home);
  if (threadIdx.x == 0) marks[0] = kVerify ? -seq.length : seq.first_record < 0 ? 0 : seq.first_record + seq.length;
  if (kVerify && threadIdx.x < seq.length) marks[1 + threadIdx.x] = (u64(2) << threadIdx.x) - 1;
}
