// The preparer role: everything about a chunk that does not depend on the state. The warps take chunks in
// turn and each works alone, so preparers never wait for each other.
#pragma once

#include "channel_decay.cuh"
#include "inverse.cuh"
#include "reflection.cuh"
#include "scalar_decay.cuh"

template <class Tile> DEVICE void fill_tail(KeyTiles& tiles, int tokens, float value) {
  if constexpr (Tile::kBytes > 0) {
    using T = typename Tile::Element;
    const u32 word = kSame<T, f32> ? __float_as_uint(value) : pack<T>({value, value});
    constexpr int kVector = 16 / sizeof(T), kPerToken = Tile::kChannels / kVector;
#pragma unroll 1
    for (u32 index = tokens * kPerToken + lane(); index < kChunk * kPerToken; index += 32) {
      char* vector = Tile::at(tiles, index / kPerToken, index % kPerToken * kVector);
      *reinterpret_cast<uint4*>(vector) = {word, word, word, word};
    }
  }
}

// A tile's rows past a chunk's end hold other tokens. Turn them into ones that change nothing.
DEVICE void blank_tail(KeyTiles& tiles, int tokens) {
  fill_tail<KeyTile>(tiles, tokens, 0.f);
  fill_tail<QueryTile>(tiles, tokens, 0.f);
  fill_tail<GateTile>(tiles, tokens, kActivatedDecay ? 0.f : __uint_as_float(0xff800000));
  fill_tail<EraseTile>(tiles, tokens, 0.f);
  __syncwarp();
}

// Norms and write strengths are never multiplied into the tiles. They become weights that the scan applies in fp32.
template <class Decay>
DEVICE void prepare_chunk(const Params& params, Decay& decay, PreparerScratch& scratch, KeyTiles& tiles,
                          ChunkInfo& info, const Chunk& chunk, int head) {
  const int token = chunk.token + min(lane_token(), chunk.count - 1);
  const Beta beta = kChannelGates ? Beta{} : params.beta[params.beta_strides(token, head)];
  if (chunk.count < kChunk) blank_tail(tiles, chunk.count);
  const Decayed decayed = decay(tiles, info, chunk, head);

  const float key_norm = params.scalars.inverse_norm(decayed.key_squares);
  const float query_norm = params.scalars.inverse_norm(decayed.query_squares) * params.scalars.scale;
  const float strength = key_norm * (kChannelGates ? 1.f : params.scalars.erase_gate(to_float(beta)));
  if constexpr (kMayReflect) {
    const auto erased = [&](int i) { return decayed.products.block[i][i].top; };
    const float erasure = (kChannelGates ? diagonal(erased) : decayed.key_squares) * key_norm * strength;
    info.reflects = reflects(erasure, decayed.own);
  }
  if (lane() < kChunk) {
    const float from_start = kChannelDecay ? 1.f : ex2_approx(decayed.from_start);
    info.erase[lane()] = key_norm * from_start;
    info.query[lane()] = query_norm * from_start;
    info.update[lane()] = strength * (kChannelDecay ? 1.f : ex2_approx(decayed.to_end));
    scratch.log2_decay[lane()] = decayed.from_start, scratch.strength[lane()] = strength;
    scratch.key_norm[lane()] = key_norm, scratch.query_norm[lane()] = query_norm;
  }
  __syncwarp();

  Triangles weighted;
  for_each_block([&](int i, int j) {
    const auto row = [&](const float* values) { return (values + lane_row())[8 * i]; };
    const auto columns = [&](const float* values) {
      return reinterpret_cast<const float2*>(values + lane_column())[4 * j];
    };
    float2 weights = columns(scratch.strength);
    if constexpr (!kChannelDecay)
      weights =
          weights * ex2_approx(float2{row(scratch.log2_decay), row(scratch.log2_decay)} - columns(scratch.log2_decay));
    const FragC block = scale_columns(decayed.products.block[i][j], weights);
    const auto causal = [&](int below, int across) { return j < i || across <= below; };
    weighted.block[i][j] = {block.top * -row(scratch.key_norm), masked(block.bottom * row(scratch.query_norm), causal)};
    fence_registers(weighted.block[i][j]);
  });
  // This test always passes. It stops the assembler from interleaving the two steps, which would spill.
  if (params.heads > 0) solve(weighted, info.mixer);
  fence_proxy_async();
}

template <class Decay> DEVICE void prepare_chunks(const Params& params, Shared& shared, int warp) {
  PreparerScratch& scratch = shared.scratch[warp];
  Decay decay(params, scratch);
  PipelineState<kLoadedBarriers> loaded = {warp};
  int head = -1;
  for (int stage = warp % kStages;; stage = (stage + kPrepareWarps) % kStages, loaded.advance(kPrepareWarps)) {
    mbarrier_wait(shared.loaded[loaded.index], loaded.parity);
    ChunkInfo& info = shared.infos[stage];
    const bool stops = info.job.kind == kNoJob;
    if (const Chunk chunk = info.chunk; chunk.count > 0) {
      if (info.job.band.head() != head) decay.switch_head(head = info.job.band.head()), __syncwarp();
      prepare_chunk(params, decay, scratch, shared.keys[stage], info, chunk, head);
    }
    mbarrier_arrive(shared.prepared[stage]);
    if (stops) return;
  }
}
