// What the loader's warp writes: the output that the scan hands over, and zeros for padding. Half a warp takes a token.
#pragma once

#include "stage.cuh"

static_assert(kValueDim == 16 * 8, "each lane of half a warp has eight channels");

struct alignas(16) EightOutputs { PackedQuad<Output> quads[2]; };

class OutputWriter {
 public:
  DEVICE OutputWriter(const Params& params, Shared& shared) : params_(params), weights_(shared.norm_weights) {
    if constexpr (kNorm) weights_[lane()] = load_channels(params.norm_weight);
    __syncwarp();
  }

  DEVICE void write(ValueTiles& tiles, const Squares& squares, const Chunk& chunk, int head) const {
    float scales = 0.f;
#pragma unroll
    for (int warp = 0; kNorm && warp < kScanWarps; ++warp) scales += squares.by_warp[warp][lane() % kChunk];
    scales = rsqrt_approx(scales * (1.f / kValueDim) + params_.norm_eps);
    const Quad weights[2] = {weights_[kNorm ? channel() / 4 : 0], weights_[kNorm ? channel() / 4 + 1 : 0]};
    Output* out = params_.out + params_.out_strides(chunk.token + lane() / 16, head) + channel();
#pragma unroll 1
    for (int first = 0; first < chunk.count; first += 8) {
      uint4 rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        rows[i] = *reinterpret_cast<uint4*>(ValueTile::at(tiles, 2 * i + lane() / 16, channel()) + first * 128);
#pragma unroll
      for (int i = 0; i < 4; ++i, out += 2 * params_.out_strides.outer) {
        const int token = first + 2 * i + lane() / 16;
        const EightOutputs outputs = finished(rows[i], kNorm ? shfl(scales, token) : 1.f, weights);
        if (token < chunk.count) *reinterpret_cast<EightOutputs*>(out) = outputs;
      }
    }
  }

  DEVICE void zero(const Piece& padding) const {
#pragma unroll 1
    for (int token = padding.first; token < min(padding.first + kPieceTokens, padding.last); ++token) {
#pragma unroll 4
      for (int head = lane() / 16; head < params_.heads; head += 2)
        *reinterpret_cast<EightOutputs*>(params_.out + params_.out_strides(token, head) + channel()) = {};
    }
  }

 private:
  static DEVICE int channel() { return lane() % 16 * 8; }

  static DEVICE EightOutputs finished(uint4 handed, float scale, const Quad (&weights)[2]) {
    if constexpr (kNorm) {
      const auto scaled = [&](u32 low, u32 high, const Quad& own) {
        return PackedQuad<Output>::of(PackedQuad<Handed>{low, high}.widen() * scale * own);
      };
      return {scaled(handed.x, handed.y, weights[0]), scaled(handed.z, handed.w, weights[1])};
    } else {
      return {{{handed.x, handed.y}, {handed.z, handed.w}}};
    }
  }

  const Params& params_;
  Quad* const weights_;
};
