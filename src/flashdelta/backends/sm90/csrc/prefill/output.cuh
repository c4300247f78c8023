// Zeros for the output of padding. Half a warp takes a token.
#pragma once

#include "stage.cuh"

static_assert(kValueDim == 16 * 8, "each lane of half a warp has eight channels");

DEVICE int output_channel() { return lane() % 16 * 8; }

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
