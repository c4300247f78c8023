// A journal's records on their way in from and out to device memory. `journal.py` describes the layout.
#pragma once

#include "decay.cuh"
#include "locate.cuh"
#include "shared.cuh"

constexpr int kRecordFloats = 2 * kDim + (kChannelDecay ? kDim : 4);

DEVICE float* record_at(const Params& params, const Place& place, const Row& row, int index) {
  return params.records +
         ((u64(u32(row.home)) * params.heads + place.head) * params.capacity + u32(index)) * kRecordFloats;
}

// Starts to copy the oldest records on a path, takes them off it, and returns their number.
DEVICE int fetch_records(const Params& params, const Place& place, const Row& row, Shared& shared, u64& path) {
  int count = 0;
#pragma unroll 1
  for (; kJournal && path && count < kRecordBatch; ++count, path &= path - 1) {
    if (count % kWarps != place.warp) continue;
    const float* stored = record_at(params, place, row, __ffsll(path) - 1);
    Record& record = shared.records[count];
    fetch_channels(&record.key.own(), stored);
    fetch_channels(&record.update.own(), stored + kDim);
    if (kChannelDecay || lane() == 0) fetch_channels(&record.decay.own(), stored + 2 * kDim);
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

// A barrier that says whether records are left. Warps that read marks as they changed would otherwise disagree.
DEVICE bool meet_block(u64 path) {
  if constexpr (kJournal) return __syncthreads_or(path != 0);
  __syncthreads();
  return false;
}

// The keys and decays, which all of a head's blocks hold. Each block writes the updates of its own rows.
DEVICE void write_records(const Params& params, const Place& place, const Row& row, Shared& shared,
                          const Batch& batch) {
  if (!kJournal || row.first_record < 0 || place.share != kShares - 1) return;
#pragma unroll 1
  for (int step = place.warp; step < batch.count; step += kWarps) {
    float* stored = record_at(params, place, row, row.first_record + batch.first + step);
    store_channels(stored, shared.tokens[step].key().own());
    if constexpr (kChannelDecay) store_channels(stored + 2 * kDim, shared.tokens[step].log2_decay.own());
    else if (lane() == 0) stored[2 * kDim] = shared.tokens[step].log2_decay[0];
  }
}

DEVICE void write_marks(const Params& params, const Place& place, const Row& row) {
  if (!kJournal || place.share > 0 || row.is_muted()) return;
  i64* marks = marks_of(params, place, row.home);
  if (threadIdx.x == 0) marks[0] = kVerify ? -row.length : row.first_record < 0 ? 0 : row.first_record + row.length;
  if (kVerify && threadIdx.x < row.length) marks[1 + threadIdx.x] = (u64(2) << threadIdx.x) - 1;
}
