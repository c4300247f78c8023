// Zeros for the output of padding. Half a warp takes a band of a token.
#pragma once

#include "stage.cuh"

static_assert(kBandRows == 16 * 8, "each lane of half a warp has eight channels");

DEVICE int output_channel() { return lane() % 16 * 8; }

DEVICE void zero_output(const Params& params, const Piece& padding) {
#pragma unroll 1
  for (int token = padding.first; token < min(padding.first + kPieceTokens, padding.last); ++token) {
#pragma unroll 4
    for (Band band = {lane() / 16}; band.index < bands_in(params); band.index += 2) {
      if (!band.has_row(output_channel())) continue;
      Output* first = params.out + params.out_strides(token, band.head()) + band.first_value();
      uint4* vectors = reinterpret_cast<uint4*>(first + output_channel());
#pragma unroll
      for (int i = 0; i < sizeof(Output) / 2; ++i) vectors[i] = {};
    }
  }
}
