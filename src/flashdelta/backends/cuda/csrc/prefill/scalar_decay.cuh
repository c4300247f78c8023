// GDN's decay. The raw q and k stay the operands of every product, and decay is applied afterwards in fp32.
#pragma once

#include "gates.cuh"
#include "products.cuh"

class ScalarDecay {
 public:
  DEVICE ScalarDecay(const Params& params, PreparerScratch& scratch) : params_(params), scratch_(scratch) {}

  DEVICE void switch_head(int head) {
    const DecayGate gate(params_, head, 1.f);
    if (lane() == 0) scratch_.gate = gate, scratch_.biases[0] = gate.bias(params_, head, 0);
  }

  DEVICE Decayed operator()(KeyTiles& tiles, ChunkInfo& info, const Chunk& chunk, int head) {
    // This load is first so that the products hide its latency.
    const Gate raw = params_.g[params_.g_strides(chunk.token + min(lane_token(), chunk.count - 1), head)];

    // Each product takes eight channels. With sixteen, the keys would have to be moved to serve as both operands.
    Triangles products = {};
    FragC squares[kBlocks] = {};
    const auto add = [&](const EightChannels& x) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) squares[i] = mma_m16n8k8_bf16(x.key(i), x.query(i), x.query(i), squares[i]);
      for_each_block([&](int i, int j) {
        products.block[i][j] = mma_m16n8k8_bf16(x.key(i), x.query(i), x.key(j), products.block[i][j]);
      });
    };
    EightChannels even(tiles, 0);
#pragma unroll 1
    for (int channel = 8; channel < kKeyDim - 8; channel += 16) {
      const EightChannels odd(tiles, channel);
      add(even);
      even = EightChannels(tiles, channel + 8);
      add(odd);
    }
    const EightChannels last(tiles, kKeyDim - 8);
    add(even), add(last);
    const float key_squares = diagonal([&](int i) { return products.block[i][i].top; });
    const float query_squares = diagonal([&](int i) { return squares[i].bottom; });

    const float gate = max_nan(scratch_.gate(to_float(raw), scratch_.biases[0]), kLog2DecayFloor);
    const float sum = running_sum(lane_token() < chunk.count ? gate : 0.f);
    const float total = shfl(sum, 31);
    if (lane() < 8) info.decay[lane()] = ex2_approx(total);
    if (kActivatedDecay && gate > 0.f) report(params_, kPositiveDecay, info.job.sequence);
    return {products, key_squares, query_squares, sum, total - sum, gate};
  }

 private:
  // Eight channels of every key and query.
  struct EightChannels {
    FragA pairs[kBlocks / 2];

    DEVICE EightChannels(KeyTiles& tiles, int channel) {
      char* row = KeyTile::at(tiles, lane() % 8 + lane() / 16 * 8 + lane() / 8 % 2 * kChunk, channel);
#pragma unroll
      for (FragA& x : pairs) {
        x = ldmatrix(row);
        if constexpr (kSame<Input, f16>) {  // the state that they will multiply can exceed fp16's range
#pragma unroll
          for (u32& block : x.block) block = pack<bf16>(unpack<f16>(block));
          stmatrix(row, x);
        }
        row += 16 * 128;
      }
    }

    DEVICE u32 key(int block) const { return pairs[block / 2].block[block % 2 * 2]; }
    DEVICE u32 query(int block) const { return pairs[block / 2].block[block % 2 * 2 + 1]; }
  };

  static DEVICE float running_sum(float value) {
#pragma unroll
    for (int tokens = 1; tokens < kChunk; tokens *= 2) {
      const float earlier = shfl(value, lane() - tokens);
      if (lane_token() >= tokens) value += earlier;
    }
    return value;
  }

  const Params& params_;
  PreparerScratch& scratch_;
};
