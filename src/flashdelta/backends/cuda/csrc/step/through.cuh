// Runs one token over a tile of records without building the state that they lead to.
//
// For a query or an eraser x, with D a decay from some point to the end of the token:
//
//     S x = S_stored (D_stored * x) + sum over records of update (key . D_record * x)
#pragma once

#include "recurrence.cuh"

// Whether the sequence may. A state that is stored has to be built, and so has one behind more than a tile.
DEVICE bool may_read_through(const Plan& plan) {
  return kReadsThrough && plan.seq.target < 0 && !(kManyTiles && plan.rest.records);
}

// A thread takes a channel, as in `weigh_keys`.
DEVICE void decay_probes(Shared& shared) {
  Token& token = shared.tokens[0];
  for_each_key([&](int channel) {
    const float kept = decode_decay(shared.records_decay[channel]) * decode_decay(token.decay[channel]);
    shared.probes.vectors[0][channel] = kept * token.query()[channel];
    shared.probes.vectors[1][channel] = kept * token.key()[channel] * (kChannelGates ? token.erase[channel] : 1.f);
  });
}

// Each warp that fetched keys multiplies its own.
DEVICE void relate_records(const Place& place, Shared& shared, u32 present) {
  Token& token = shared.tokens[0];
  if (place.warp == 0) {
    const float overlap = warp_sum(token.key().own().dot(token.query().own()));
    if (lane() == 0) shared.probes.overlap = overlap;
  }
  if (record_warp(place) < 0 || !present) return;
  Channels query = token.query().own(),
           eraser = kChannelGates ? token.key().own() * token.erase.own() : token.key().own();
  if constexpr (kChannelDecay) query = query * token.factors(), eraser = eraser * token.factors();
  float sums[kTileRecords / 2];
#pragma unroll
  for (int turn = 0; turn < kTileRecords / 4; ++turn) {
    const Channels key = shared.records[record_warp(place) + 4 * turn].key.own();
    sums[2 * turn] = key.dot(query), sums[2 * turn + 1] = key.dot(eraser);
  }
  constexpr int kLanesPerSum = 32 * sizeof(float) / sizeof sums;
  const float sum = sum_across<32>(sums);
  const int index = lane() / kLanesPerSum;
  float2& products = shared.probes.products[record_warp(place) + index / 2 * 4];
  if (lane() % kLanesPerSum == 0) (index % 2 ? products.y : products.x) = sum;
}

DEVICE void read_through(const State& stored, const Params& params, const Place& place, const Sequence& seq,
                         Shared& shared, const TokenTile& tile) {
  const u32 present = shared.plan.present;
  Token& token = shared.tokens[0];
  activate_records(place, shared, present);
  if constexpr (kChannelDecay) __syncthreads(), weigh_keys(shared, present), decay_probes(shared), __syncthreads();
  relate_records(place, shared, present);

  float sums[2 * kRows] = {};  // by row, of the query and then the eraser
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Quad x = kChannelDecay ? shared.probes.vectors[which].held(quad) : token.vectors[which].held(quad);
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[2 * r + which] = stored.rows[r][quad].dot(x, sums[2 * r + which]);
    }
  }
  __syncthreads();

#pragma unroll
  for (float& sum : sums) sum *= kChannelDecay ? 1.f : decode_decay(shared.records_decay[0]);
#pragma unroll
  for (int turn = 0, index = lane() % 4; turn < kTileRecords / 4; ++turn, index += 4) {
    const float2 products = shared.probes.products[index];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float update = shared.records[index].decayed_update(place.first_value() + r);
      if (has_record(present, index)) sums[2 * r] += update * products.x, sums[2 * r + 1] += update * products.y;
    }
  }
  // Of two lanes, the first now has a row's product with the query, and the second that with the eraser.
  const float read = sum_across<4>(sums) * (kChannelDecay ? 1.f : decode_decay(token.decay[0]));
  const float erased = __shfl_xor_sync(kFullMask, read, 1);
  const int value = place.first_value() + lane() / 2 % 2;
  const float update = token.update(value, erased), output = fmaf(update, shared.probes.overlap, read);
  if (lane() % 2 == 0) write_output(params, place, shared, tile.token, 0, value, seq.is_muted() ? 0.f : output);
  if (lane() % 2 == 0 && seq.first_record >= 0)
    recorded_updates(params, place, seq.ring, seq.first_record)[value] = from_float<Recorded>(update);
}
