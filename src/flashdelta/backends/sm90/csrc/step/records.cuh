// Records on their way in from and out to device memory.
#pragma once

#include "cursor.cuh"
#include "decay.cuh"

// A journal's decays are base-2 logarithms, and the caller's are natural ones.
DEVICE float log2_of(float recorded) { return kJournal ? recorded : max_nan(recorded * kLog2E, kLog2DecayFloor); }
DEVICE float to_record(float log2_decay) { return kJournal ? log2_decay : log2_decay * (1 / kLog2E); }

// A record's updates to a thread's two rows.
struct alignas(2 * sizeof(Recorded)) UpdatePair {
  Recorded first, second;
  DEVICE float2 widen() const { return {to_float(first), to_float(second)}; }
};

DEVICE Recorded* recorded_updates(const Params& params, const Place& place, u32 ring, u32 at) {
  return params.record_updates + params.record_updates_strides(ring, place.head, wrapped(params, at));
}

DEVICE float* recorded_decay(const Params& params, const Place& place, u32 ring, u32 at) {
  return params.record_decays + params.record_decays_strides(ring, place.head, wrapped(params, at));
}

// What a tile of records leaves in registers. A place whose record is not on the path counts as one of zeros.
struct RecordLoads {
  u32 present;
  UpdatePair updates[kReadsRecords ? kTileRecords / 4 : 2];  // of every fourth record, from this lane's own on
  float decay, earlier_decay;                                // a scalar one. Lane j of the last warp has record j's.

  DEVICE bool has(int record) const { return present >> record & 1; }
  DEVICE int last() const { return max(31 - __clz(present), 0); }

  DEVICE float2 weighted_updates(Shared& shared, int turn) const {
    const float2 pair = updates[turn].widen();
    const float weight = kChannelDecay ? 1.f : shared.records[4 * turn + lane() % 4].weight();
    return {pair.x * weight, pair.y * weight};
  }
};

// The last four warps fetch the keys. Of eight, those have no tokens to wait for.
DEVICE int key_warp(const Place& place) { return int(place.warp) - (kWarps - 4); }

// Starts to load the oldest records on a path, and takes them off it.
DEVICE RecordLoads fetch_records(const Params& params, const Place& place, Shared& shared, Path& path) {
  RecordLoads loads = {};
  if (!kReadsRecords || !path.records) return loads;
  const u32 skipped = __ffsll(path.records) - 1, first = path.start + skipped;
  loads.present = path.records >> skipped & low_bits(kTileRecords);
  path.records ^= u64(loads.present) << skipped;

  const Recorded* updates = params.record_updates + params.record_updates_strides(path.ring, place.head, 0);
  const u32 own = loads.present >> lane() % 4;
#pragma unroll
  for (int turn = 0; turn < kTileRecords / 4; ++turn) {
    const u64 offset = u64(wrapped(params, first + lane() % 4 + 4 * turn)) * params.record_updates_strides.place;
    if (own >> 4 * turn & 1)
      loads.updates[turn] = *reinterpret_cast<const UpdatePair*>(updates + place.first_value() + offset);
  }
  if (key_warp(place) < 0) return loads;

  const Recorded* keys = params.record_keys + params.record_keys_strides(path.ring, path.key_head, 0);
#pragma unroll
  for (int index = key_warp(place), turn = 0; turn < kTileRecords / 4; index += 4, ++turn) {
    Record& record = shared.records[index];
    if (loads.has(index)) {
      fetch_channels(&record.key.own(), keys + u64(wrapped(params, first + index)) * params.record_keys_strides.place);
      if (kChannelDecay) fetch_channels(&record.decay().own(), recorded_decay(params, place, path.ring, first + index));
    } else {
      record.key.own() = {};
      if (kChannelDecay) record.decay().own() = {};
    }
  }
  if (!kChannelDecay && place.warp == kWarps - 1 && loads.has(lane())) {
    loads.decay = *recorded_decay(params, place, path.ring, first + lane());
    if (kCumulative && skipped + lane() > 0)
      loads.earlier_decay = *recorded_decay(params, place, path.ring, first + lane() - 1);
  }
  return loads;
}

// Waits for a tile's keys. A sum of decays runs from the newest record back, so that none is a difference of others.
DEVICE void activate_records(const Place& place, Shared& shared, const RecordLoads& loads) {
  if (!kChannelDecay && place.warp == kWarps - 1) {
    const float own = log2_of(loads.decay - loads.earlier_decay);
    float sum = own;
#pragma unroll
    for (int distance = 1; distance < kTileRecords; distance *= 2) sum += shfl(sum, min(lane() + distance, 31));
    const float later = shfl(sum, lane() + 1);
    if (lane() < kTileRecords) shared.records[lane()].decays[0] = {encode_decay(own), ex2_approx(later)};
    if (lane() == 0) shared.records_decay[0] = encode_decay(sum);
  }
  if (key_warp(place) < 0 || !loads.present) return;
  cp_async_wait_all();
#pragma unroll
  for (int turn = 0; !kSame<Recorded, f32> && turn < kTileRecords / 4; ++turn) {
    Quad& key = shared.records[key_warp(place) + 4 * turn].key.own();
    key = widen_cell<Recorded>(&key);
  }
}

// For a decay by channel, a thread takes each channel of the keys through the later records.
DEVICE void weigh_keys(Shared& shared, const RecordLoads& loads) {
  static_assert(kKeyDim <= 32 * kWarps, "each channel has a thread");
  if (threadIdx.x >= kKeyDim) return;
  float sum = 0.f;
#pragma unroll 1
  for (int block = loads.present ? loads.last() / 4 : -1; block >= 0; --block) {
#pragma unroll
    for (int i = 3; i >= 0; --i) {
      Record& record = shared.records[4 * block + i];
      record.key[threadIdx.x] *= ex2_approx(sum);
      sum += log2_of(record.decay()[threadIdx.x]);
    }
  }
  shared.records_decay[threadIdx.x] = encode_decay(sum);
}

// One CTA of a head writes the decays, and one of those that share them the keys. Each writes its own rows' updates.
DEVICE void write_records(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                          const TokenTile& tile) {
  if (!kRecords || seq.first_record < 0 || place.cta != kCtasPerHead - 1) return;
  const u32 key_head = place.head / params.by_key_group;
#pragma unroll 1
  for (int t = place.warp; t < tile.count; t += kWarps) {
    Token& token = shared.tokens[t];
    const u32 at = seq.first_record + tile.step(t);
    if (key_head * params.key_group == place.head)
      store_channels(params.record_keys + params.record_keys_strides(seq.ring, key_head, wrapped(params, at)),
                     token.key().own());
    if constexpr (kChannelDecay)
      store_channels(recorded_decay(params, place, seq.ring, at),
                     token.log2_decay.own().map([](float x) { return to_record(x); }));
  }
  if (kChannelDecay || place.warp != kWarps - 1 || lane() >= tile.count) return;
  float decay = to_record(shared.tokens[lane()].log2_decay[0]);
  if constexpr (kCumulative) {
    const u32 first = wrapped(params, seq.first_record + tile.first);
    for (int t = 0; t < lane(); ++t) decay += to_record(shared.tokens[t].log2_decay[0]);
    if (seq.continues || tile.first > 0) decay += *recorded_decay(params, place, seq.ring, first + params.places - 1);
  }
  *recorded_decay(params, place, seq.ring, seq.first_record + tile.step(lane())) = decay;
}
