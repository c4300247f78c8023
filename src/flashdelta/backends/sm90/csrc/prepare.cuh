// The preparer role: everything about a chunk that does not depend on the state. Each warp takes every seventh
// chunk and works on it alone, so preparers never wait for each other.
#pragma once

#include "channel_decay.cuh"
#include "inverse.cuh"
#include "scalar_decay.cuh"

template <class Tile> DEVICE void fill_tail(Tiles& tiles, int tokens, float value) {
  if constexpr (Tile::kBytes > 0) {
    using T = typename Tile::Element;
    const u32 word = kSame<T, f32> ? __float_as_uint(value) : pack<T>({value, value});
    constexpr int kVector = 16 / sizeof(T), kPerToken = kDim / kVector;
#pragma unroll 1
    for (int index = tokens * kPerToken + lane(); index < kChunk * kPerToken; index += 32)
      *reinterpret_cast<uint4*>(Tile::at(tiles, index / kPerToken, index % kPerToken * kVector)) = {word, word, word, word};
  }
}

// Rows past a sequence's end hold the next one's tokens. Turn them into tokens that change nothing.
DEVICE void blank_tail(Tiles& tiles, int tokens) {
  fill_tail<KeyTile>(tiles, tokens, 0.f);
  fill_tail<QueryTile>(tiles, tokens, 0.f);
  fill_tail<ValueTile>(tiles, tokens, 0.f);
  fill_tail<GateTile>(tiles, tokens, kBounded || kSoftplus ? __uint_as_float(0xff800000) : 0.f);
  fill_tail<EraseTile>(tiles, tokens, 0.f);
  fill_tail<WriteTile>(tiles, tokens, 0.f);
  __syncwarp();
}

// Norms and write strengths are never multiplied into the tiles. They become weights that the scan applies in fp32.
template <class Decay> DEVICE void prepare_chunk(const Params& params, Decay& decay, Tiles& tiles, Record& record, const Job& job) {
  Beta beta[2] = {};
  if constexpr (!kChannelGates) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      beta[half] = params.beta[params.beta_strides(job.token + min(8 * half + lane_row(), job.remaining - 1), job.head)];
  }
  if (job.remaining < kChunk) blank_tail(tiles, job.remaining);
  const Decayed decayed = decay(tiles, record, job);

  float key_norm[2], query_norm[2];
  float2 columns[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    key_norm[half] = inverse_norm(params, decayed.key_squares[half]);
    query_norm[half] = inverse_norm(params, decayed.query_squares[half]) * params.scale;
    const float strength = key_norm[half] * (kChannelGates ? 1.f : erase_gate(params, to_float(beta[half])));
    columns[half] = as_columns(strength);
    if (lane_column() == 0) {
      record.erase[8 * half + lane_row()] = key_norm[half] * decayed.from_start[half];
      record.query[8 * half + lane_row()] = query_norm[half] * decayed.from_start[half];
      record.update[8 * half + lane_row()] = strength * decayed.to_end[half];
    }
  }

  const Stacked top = scale_columns(decayed.products.top, columns[0]);
  const Stacked corner = scale_columns(decayed.products.corner, columns[0]);
  const Stacked bottom = scale_columns(decayed.products.bottom, columns[1]);
  const Triangle solve = invert({top.top * -key_norm[0], corner.top * -key_norm[1], bottom.top * -key_norm[1]});
  const auto causal = [](int i, int j) { return j <= i; };
  record.solve_and_mix[0][lane()] = {solve.top, masked(top.bottom * query_norm[0], causal)};
  record.solve_and_mix[1][lane()] = {solve.corner, corner.bottom * query_norm[1]};
  record.solve_and_mix[2][lane()] = {solve.bottom, masked(bottom.bottom * query_norm[1], causal)};
  fence_async_proxy();
}

template <class Decay> DEVICE void prepare_chunks(const Params& params, Shared& shared, int warp) {
  Decay decay(params, shared.biases[warp]);
  Cursor<kLoadedBarriers> loaded = {warp};
  for (int stage = warp % kStages;; stage = (stage + kPrepareWarps) % kStages, loaded.advance(kPrepareWarps)) {
    wait(shared.loaded[loaded.index], loaded.parity);
    const Job job = shared.records[stage].job;
    if (job.remaining > 0 && !(EXP & 8)) prepare_chunk(params, decay, shared.tiles[stage], shared.records[stage], job);
    arrive_as_warp(shared.prepared[stage]);
    if (job.kind == kEmpty) return;
  }
}
