// The norm role: scales and gates the output that the scan hands over, and writes it. Half a warp takes a token.
//
// The scan's time is the latency of each warp's instructions, so this work is cheaper on any other warp.
#pragma once

#include "output.cuh"

static_assert(!kNorm || kBands == 1, "a norm needs the whole head in one job");

DEVICE bool has_outputs() { return Band{}.has_row(output_channel()); }

// A lane's channels of one token.
struct Octet {
  float2 pairs[4];

  template <class Tile, class T = typename Tile::Element> static DEVICE Octet load(ValueTiles& tiles, u32 token) {
    const auto words = [&](int channel) {
      return *reinterpret_cast<uint4*>(Tile::at(tiles, token % 8 + lane() / 16, output_channel() + channel) +
                                       token / 8 * 8 * 128);
    };
    const uint4 x = words(0);
    if constexpr (kSame<T, f32>) {
      const auto pair = [](u32 first, u32 second) { return float2{__uint_as_float(first), __uint_as_float(second)}; };
      const uint4 y = words(4);
      return {pair(x.x, x.y), pair(x.z, x.w), pair(y.x, y.y), pair(y.z, y.w)};
    } else {
      return {unpack<T>(x.x), unpack<T>(x.y), unpack<T>(x.z), unpack<T>(x.w)};
    }
  }

  DEVICE void store(Output* out, bool is_token) const {
    uint4* vectors = reinterpret_cast<uint4*>(out);
    if constexpr (kSame<Output, f32>) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 low = pairs[2 * i], high = pairs[2 * i + 1];
        const uint4 words = {__float_as_uint(low.x), __float_as_uint(low.y), __float_as_uint(high.x),
                             __float_as_uint(high.y)};
        st_global(vectors + i, words, is_token);
      }
    } else {
      const auto word = [&](int i) { return pack<Output>(pairs[i]); };
      st_global(vectors, {word(0), word(1), word(2), word(3)}, is_token);
    }
  }
};

class Norm {
 public:
  DEVICE Norm(const Params& params, Shared& shared, int warp) : params_(params), shared_(shared), first_(8 * warp) {
    const auto half = [&](int i) {
      return has_outputs() ? 0.5f * to_float(params.norm_weight[output_channel() + i]) : 0.f;
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) half_weights_.pairs[i] = {half(2 * i), half(2 * i + 1)};
  }

  DEVICE void run() {
    PipelineState<kStages> stage;
    PipelineState<kValueStages> values;
    for (bool is_last = false; !is_last; stage.advance(), values.advance()) {
      mbarrier_wait(shared_.scanned[stage.index], stage.parity);
      const ChunkInfo& info = shared_.infos[stage.index];
      is_last = is_last_stop(info.job);
      if (const Chunk chunk = info.chunk; chunk.has(Chunk::kHasOutput))
        write(shared_.values[values.index], chunk, info.job.band.head());
      fence_proxy_async();
      mbarrier_arrive(shared_.released[stage.index]);
    }
  }

 private:
  // The warps take eight tokens each in turn.
  DEVICE void write(ValueTiles& tiles, const Chunk& chunk, int head) {
#pragma unroll 1
    for (; first_ < kChunk; first_ += 8 * kNormWarps) {
      const u32 first = first_;
      if (first >= chunk.count) continue;
      Output* out = params_.out + params_.out_strides(chunk.token + first + lane() / 16, head) + output_channel();
      Octet x[4];
      float squares[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[i] = has_outputs() ? Octet::load<ValueTile, Handed>(tiles, first / 8 * 8 + 2 * i) : Octet{};
#pragma unroll
        for (const float2 pair : x[i].pairs) squares[i] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares[i]));
      }
      // Lanes 4i to 4i + 3 of half a warp get token i's.
      const float scales = rsqrt_approx(sum_across<16>(squares) * (1.f / kValueDim) + params_.norm_eps);
#pragma unroll
      for (int i = 0; i < 4; ++i, out += 2 * params_.out_strides.outer) {
        const Octet gates = Octet::load<NormGateTile>(tiles, first / 8 * 8 + 2 * i);
        const float scale = shfl(scales, lane() / 16 * 16 + 4 * i);
#pragma unroll
        for (int c = 0; c < 4; ++c)
          x[i].pairs[c] = x[i].pairs[c] * scale * weighted_gates(gates.pairs[c], half_weights_.pairs[c]);
        x[i].store(out, has_outputs() && first + 2 * i + lane() / 16 < chunk.count);
      }
    }
    first_ -= kChunk;
  }

  static DEVICE float2 weighted_gates(float2 z, float2 half_weights) {
    const auto gate = [](float z, float half_weight) {
      const float weighted = fmaf(tanh_approx(0.5f * z), half_weight, half_weight);
      return kNormSilu ? z * weighted : weighted;
    };
    return {gate(z.x, half_weights.x), gate(z.y, half_weights.y)};
  }

  const Params& params_;
  Shared& shared_;
  int first_;  // of this warp's next eight tokens, from the start of the current chunk
  Octet half_weights_;
};
