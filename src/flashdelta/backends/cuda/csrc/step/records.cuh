// Records on their way in from and out to device memory.
#pragma once

#include "cursor.cuh"
#include "decay.cuh"

// A journal's decays are base-2 logarithms, and the caller's are natural ones.
DEVICE float log2_of(float recorded) { return kJournal ? recorded : max_nan(recorded * kLog2E, kLog2DecayFloor); }
DEVICE float to_record(float log2_decay) { return kJournal ? log2_decay : log2_decay * (1 / kLog2E); }

DEVICE Recorded* recorded_updates(const Params& params, const Place& place, u32 ring, u32 at) {
  return params.record_updates + params.record_updates_strides(ring, place.head, wrapped(params, at));
}

DEVICE float* recorded_decay(const Params& params, const Place& place, u32 ring, u32 at) {
  return params.record_decays + params.record_decays_strides(ring, place.head, wrapped(params, at));
}

// The last four warps fetch a tile of records, every fourth each. Of eight, those have no tokens to wait for.
DEVICE int record_warp(const Place& place) { return int(place.warp) - (kWarps - 4); }
DEVICE bool has_record(u32 present, int index) { return present >> index & 1; }
DEVICE int last_record(u32 present) { return max(31 - __clz(present), 0); }

// Takes a tile of the oldest records off a path, and returns a bit for each place that holds one.
// The warps that fetch start to load them.
DEVICE u32 fetch_records(const Params& params, const Place& place, Shared& shared, Path& path) {
  if (!kReadsRecords || !path.records) return 0;
  const u32 skipped = kManyTiles ? __ffsll(path.records) - 1 : 0, first = path.start + skipped;
  const u32 present = path.records >> skipped & low_bits(kTileRecords);
  path.records ^= u64(present) << skipped;
  if (record_warp(place) < 0) return present;

  const Recorded* keys = params.record_keys + params.record_keys_strides(path.ring, path.key_head, 0);
  const Recorded* updates = params.record_updates + params.record_updates_strides(path.ring, place.head, 0);
  const float* decays = params.record_decays + params.record_decays_strides(path.ring, place.head, 0);
#pragma unroll 1
  for (int index = record_warp(place); present >> index / 8 * 8; index += 4) {
    Record& record = shared.records[index];
    if (!has_record(present, index)) {
      record.key.own() = record.update.own() = {};
      continue;
    }
    const u64 at = wrapped(params, first + index);
    fetch_channels(&record.key.own(), keys + at * params.record_keys_strides.place, kKeyDim);
    fetch_channels(&record.update.own(), updates + at * params.record_updates_strides.place, kValueDim);
    if (kChannelDecay) fetch_channels(&record.decay.own(), decays + at * params.record_decays_strides.place, kKeyDim);
  }
  if (!kChannelDecay && place.warp == kWarps - 1 && has_record(present, lane())) {
    const auto decay = [&](u32 at) { return decays + u64(wrapped(params, at)) * params.record_decays_strides.place; };
    KeyCells<kChannelDecay>& cell = shared.records[lane()].decay;
    cp_async<4>(&cell[2], decay(first + lane()));
    if (kCumulative && skipped + lane() > 0) cp_async<4>(&cell[3], decay(first + lane() - 1));
    else if (kCumulative) cell[3] = 0.f;
  }
  return present;
}

// Waits for a tile. A sum of decays runs from the newest record back, so that none is a difference of others.
DEVICE void activate_records(const Place& place, Shared& shared, u32 present) {
  if (record_warp(place) < 0) return;
  cp_async_wait_all();
#pragma unroll 1
  for (int index = record_warp(place); !kSame<Recorded, f32> && present >> index; index += 4) {
    Channels &key = shared.records[index].key.own(), &update = shared.records[index].update.own();
    key = widen_cell<Recorded>(&key), update = widen_cell<Recorded>(&update);
  }
  if (kChannelDecay || place.warp != kWarps - 1) return;
  Quad& cell = shared.records[lane() % kTileRecords].decay.cells[0];
  const float own = has_record(present, lane()) ? log2_of(cell.at[2] - (kCumulative ? cell.at[3] : 0.f)) : 0.f;
  float sum = own;
#pragma unroll
  for (int distance = 1; distance < kTileRecords; distance *= 2) sum += shfl(sum, min(lane() + distance, 31));
  const float later = shfl(sum, lane() + 1);
  if (lane() < kTileRecords) cell.at[0] = encode_decay(own), cell.at[1] = ex2_approx(later);
  if (lane() == 0) shared.records_decay[0] = encode_decay(sum);
}

// For a decay by channel, a thread takes each channel of the keys through the later records.
DEVICE void weigh_keys(Shared& shared, u32 present) {
  for_each_key([&](u32 channel) {
    float sum = 0.f;
#pragma unroll 1
    for (int block = present ? last_record(present) / 4 : -1; block >= 0; --block) {
#pragma unroll
      for (int i = 3; i >= 0; --i) {
        Record& record = shared.records[4 * block + i];
        record.key[channel] *= ex2_approx(sum);
        if (has_record(present, 4 * block + i)) sum += log2_of(record.decay[channel]);
      }
    }
    shared.records_decay[channel] = encode_decay(sum);
  });
}

// One CTA of a head writes the decays, and one of those that share them the keys. Each writes its own rows' updates.
DEVICE void write_records(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                          const TokenTile& tile) {
  if (!kRecords || seq.first_record < 0 || place.cta != kCtasPerHead - 1) return;
  const u32 key_head = place.head / params.by_key_group;
#pragma unroll 1
  for (int t = kWarps - 1 - place.warp; t < tile.count; t += kWarps) {
    Token& token = shared.tokens[t];
    const u32 at = seq.first_record + tile.step(t);
    if (key_head * params.key_group == place.head)
      store_channels(params.record_keys + params.record_keys_strides(seq.ring, key_head, wrapped(params, at)), kKeyDim,
                     token.key().own());
    if constexpr (kChannelDecay)
      store_channels(recorded_decay(params, place, seq.ring, at), kKeyDim,
                     token.log2_decay.own().map([](float x) { return to_record(x); }));
  }
  if (kChannelDecay || place.warp != kWarps - 1 || lane() >= tile.count) return;
  float decay = to_record(shared.tokens[tile.lane_token()].log2_decay[0]);
  if constexpr (kCumulative) {
    const u32 first = wrapped(params, seq.first_record + tile.first);
    for (int t = 0; t < lane(); ++t) decay += to_record(shared.tokens[t].log2_decay[0]);
    if (seq.continues || tile.first > 0) decay += *recorded_decay(params, place, seq.ring, first + params.places - 1);
  }
  *recorded_decay(params, place, seq.ring, seq.first_record + tile.step(lane())) = decay;
}
