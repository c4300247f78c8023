// The products of a chunk's tokens with each other, summed over channels by one warp.
#pragma once

#include "stage.cuh"

// Two lower-triangular matrices over a chunk's tokens, stacked block by block. Blocks with j > i are never touched.
struct Triangles { FragC block[kBlocks][kBlocks]; };

// Calls visit(i, j) for each block on or below the diagonal.
template <class F> DEVICE void for_each_block(F visit) {
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
#pragma unroll
    for (int j = 0; j < kBlocks; ++j)
      if (j <= i) visit(i, j);
  }
}

// A per-token value is one float: lane t holds that of token t % kChunk.
DEVICE int lane_token() { return lane() % kChunk; }

// The per-token value on the diagonal of the blocks block_at(0), block_at(1), ...
template <class F> DEVICE float diagonal(F block_at) {
  float value = 0.f;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const float2 block = block_at(i);
    const float entry = shfl(lane_row() % 2 ? block.y : block.x, lane() % 8 * 4 + lane() % 8 / 2);
    if (lane_token() / 8 == i) value = entry;
  }
  return value;
}

// What is known of a chunk before its norms and write strengths are applied.
struct Decayed {
  Triangles products;  // top halves: erasers times keys; bottom halves: queries times keys
  float key_squares, query_squares;
  float from_start = 0.f, to_end = 0.f;  // the log2 decays that the tiles and products do not include
  float own = 0.f;                       // the token's own log2 decay
};
