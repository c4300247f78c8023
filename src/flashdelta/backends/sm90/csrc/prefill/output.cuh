// What the loader's warp writes: the output that the scan hands over, and zeros for padding. Half a warp takes a token.
//
// One warp does all this, between the loads that the scan waits for. So each instruction counts.
#pragma once

#include "stage.cuh"

static_assert(kValueDim == 16 * 8, "each lane of half a warp has eight channels");

DEVICE int output_channel() { return lane() % 16 * 8; }

// For the scan's gates. The limit keeps a weight of zero from giving NaN.
DEVICE void invert_norm_weights(const Params& params, Shared& shared) {
  const auto inverse = [&](int value) {
    const float weight = to_float(params.norm_weight[value]);
    return fabsf(weight) < 0x1p-126f ? 0x1p127f : rcp_approx(weight);
  };
#pragma unroll
  for (int first = 0; kNorm && first < kValueDim / 2; first += 32) {
    const int pair = first + lane(), top = pair / 8 * 16 + pair % 8;
    shared.inverse_norm_weights[pair] = {inverse(top), inverse(top + 8)};
  }
}

// A token's norm. A bf16 output is scaled in pairs, by a high and a low part, so that it is rounded only once.
class Scale {
 public:
  DEVICE explicit Scale(float scale) {
    const u32 high = pack<bf16>({scale, scale});
    bits_ = kSame<Output, bf16> ? pack<bf16>({scale, scale - unpack<bf16>(high).x}) : __float_as_uint(scale);
  }

  // Stores eight channels that were handed over, scaled by one lane's norm.
  DEVICE void store(Output* out, const uint4& handed, int source, bool is_token) const {
    const u32 bits = kNorm ? shfl(bits_, source) : 0;
    const auto wide = [&](u32 pair) { return unpack<bf16>(pair) * __uint_as_float(bits); };
    const auto scaled = [&](u32 pair) {
      if constexpr (!kNorm) return pair;
      else if constexpr (kSame<Output, f16>) return pack<f16>(wide(pair));
      else return fma_bf16x2(pair, __byte_perm(bits, 0, 0x1010), mul_bf16x2(pair, __byte_perm(bits, 0, 0x3232)));
    };
    const auto words = [](float2 low, float2 high) {
      return uint4{__float_as_uint(low.x), __float_as_uint(low.y), __float_as_uint(high.x), __float_as_uint(high.y)};
    };
    uint4* vectors = reinterpret_cast<uint4*>(out);
    if constexpr (kSame<Output, f32>) {
      st_global(vectors, words(wide(handed.x), wide(handed.y)), is_token);
      st_global(vectors + 1, words(wide(handed.z), wide(handed.w)), is_token);
    } else {
      st_global(vectors, {scaled(handed.x), scaled(handed.y), scaled(handed.z), scaled(handed.w)}, is_token);
    }
  }

 private:
  u32 bits_;
};

DEVICE void write_output(const Params& params, ValueTiles& tiles, const Squares& squares, const Chunk& chunk,
                         int head) {
  float sum = 0.f;
#pragma unroll
  for (int warp = 0; kNorm && warp < kScanWarps; ++warp) sum += squares.by_warp[warp][lane() % kChunk];
  const Scale scale(rsqrt_approx(sum * (1.f / kValueDim) + params.norm_eps));
  Output* out = params.out + params.out_strides(chunk.token + lane() / 16, head) + output_channel();
#pragma unroll 1
  for (int first = 0; first < chunk.count; first += 16) {
    uint4 rows[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      rows[i] = *reinterpret_cast<uint4*>(ValueTile::at(tiles, 2 * i % 8 + lane() / 16, output_channel()) +
                                          (first + i / 4 * 8) * 128);
#pragma unroll
    for (int i = 0; i < 8; ++i, out += 2 * params.out_strides.outer) {
      const int token = first + 2 * i + lane() / 16;
      scale.store(out, rows[i], token, token < chunk.count);
    }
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
