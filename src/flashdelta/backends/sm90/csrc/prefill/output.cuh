// Output that does not leave by TMA: that of short chunks, and zeros for padding. Half a warp takes a token.
#pragma once

#include "stage.cuh"

static_assert(kValueDim == 16 * 8, "each lane of half a warp has eight channels");

DEVICE int output_channel() { return lane() % 16 * 8; }

DEVICE void copy_output(const Params& params, ValueTiles& tiles, const Chunk& chunk, int head) {
#pragma unroll 4
  for (int token = lane() / 16; token < chunk.count; token += 2) {
    Output* out = params.out + params.out_strides(chunk.token + token, head) + output_channel();
    *reinterpret_cast<uint4*>(out) = *reinterpret_cast<uint4*>(ValueTile::at(tiles, token, output_channel()));
  }
}

DEVICE void zero_output(const Params& params, const Piece& padding) {
#pragma unroll 1
  for (int token = padding.first; token < min(padding.first + kPieceTokens, padding.last); ++token) {
#pragma unroll 4
    for (int head = lane() / 16; head < params.heads; head += 2) {
      uint4* vectors = reinterpret_cast<uint4*>(params.out + params.out_strides(token, head) + output_channel());
#pragma unroll
      for (int i = 0; i < sizeof(Output) / 2; ++i) vectors[i] = {};
    }
  }
}
