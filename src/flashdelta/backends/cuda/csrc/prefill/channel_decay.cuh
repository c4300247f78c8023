// The per-channel decay of KDA and GDN-2, which has to be multiplied into the tiles.
//
// With G the running sum of log2 decays, the scan gets erasers and queries times 2^G and keys times 2^(G_last - G).
// All three factors are at most 1. Products between tokens need 2^(G_i - G_j), split between the two operands at an
// anchor. Where 16 channels decay mildly, the chunk's start is that anchor. Otherwise there are three.
#pragma once

#include "gates.cuh"
#include "products.cuh"

static_assert(!kChannelDecay || kChunk == 16, "longer chunks would need more anchors");

class ChannelDecay {
 public:
  DEVICE ChannelDecay(const Params& params, PreparerScratch& scratch)
      : params_(params), scratch_(scratch), up_to_(selection([](int i, int j) { return j <= i; })) {
#pragma unroll
    for (u32& block : up_to_.block) block = pinned<kPreparersHaveRegisters>(block);
  }

  DEVICE void switch_head(int head) {
    const DecayGate gate(params_, head, kGateScale);
    if (lane() == 0) scratch_.gate = gate;
#pragma unroll
    for (int channel = 0; channel < kKeyDim; channel += 32)
      scratch_.biases[channel + lane()] = gate.bias(params_, head, channel + lane());
  }

  DEVICE Decayed operator()(KeyTiles& tiles, ChunkInfo& info, const Chunk&, int) {
    const DecayGate copy = scratch_.gate, &gate = kPreparersHaveRegisters ? copy : scratch_.gate;
    const LaneRow<KeyTiles> first_row = LaneRow<KeyTiles>::first().pin<kPreparersHaveRegisters>();
    Triangles products = {};
    TokenSquares key_squares = {}, query_squares = {};
    u32 mildest = 0;  // two fp16 gates
    // Gates start each round's longest chain, so they are loaded in the round before.
    constexpr bool kLoadsAhead = kPreparersHaveRegisters && sizeof(Gate) == 2;
    FragA next = kLoadsAhead ? ldmatrix<true>(GateTile::row(tiles, first_row)) : FragA{};
#pragma unroll 1
    for (int channel = 0; channel < kKeyDim; channel += 16) {
      const LaneRow<KeyTiles> row = first_row.from(channel);
      const FloatFragA raw = kLoadsAhead ? widen<Gate>(next) : GateTile::load<true>(tiles, row);
      if constexpr (kLoadsAhead) next = ldmatrix<true>(GateTile::row(tiles, first_row.from((channel + 16) % kKeyDim)));
      const FragA k = ldmatrix(KeyTile::row(tiles, row)), q = ldmatrix(QueryTile::row(tiles, row));
      float total;
      const FragA gates = activate(gate, raw, channel, total);
      if (lane() % 4 < 2) (&info.decay[lane() % 2 * 8 + lane_row()])[channel] = ex2_approx(total / kGateScale);
      for (const u32 pair : gates.block) mildest = max_nan_f16x2(mildest, pair);
      key_squares.add(k), query_squares.add(q);
      const FragA e = erasers(k, tiles, row);

      const FloatFragA exponents = sums(up_to_, gates), from_start = exp2_of(exponents);
      const FragA decayed_erasers = scaled(e, from_start), decayed_queries = scaled(q, from_start);
      stmatrix(KeyTile::row(tiles, row), decayed_erasers);
      stmatrix(QueryTile::row(tiles, row), decayed_queries);
      FloatFragA to_end;
      if (__all_sync(kFullMask, total >= kMildTotal * kGateScale)) {
        const FloatFragA undone = exp2_of(exponents, -1.f);
        const FragA keys = scaled(k, undone);
        for_each_block([&](int i, int j) { add_block(products, i, j, decayed_erasers, decayed_queries, keys); });
#pragma unroll
        for (int b = 0; b < 4; b += 2) {
          const float2 last = from_start.block[b + 1];
          const float2 whole = {shfl(last.x, lane() | 28), shfl(last.y, lane() | 28)};
          to_end.block[b] = undone.block[b] * whole;
          to_end.block[b + 1] = undone.block[b + 1] * whole;
        }
      } else {
        add_steep(products, e, q, k, gates);
        to_end = exp2_of(sums(selection([](int i, int j) { return j > i; }), gates));
      }
      if constexpr (kSame<Gate, f32>) __syncwarp();  // other lanes' plain loads read what is overwritten next
      stmatrix(UpdateTile::row(tiles, row), scaled(k, to_end));
    }
    if (const float2 most = unpack<f16>(mildest); kActivatedDecay && (most.x > 0.f || most.y > 0.f))
      report(params_, kPositiveDecay, info.job.sequence);
    return {products, key_squares.by_token(), query_squares.by_token()};
  }

 private:
  static constexpr float kGateScale = 256.f;   // lifts slow gates out of fp16's denormal range
  static constexpr float kMildTotal = -100.f;  // leaves 2^26 of fp32's range for the size of q and k
  static constexpr float kBlockFloor = -24.f;

  // Each token's sum of squares, as the diagonal of x x^T.
  struct TokenSquares {
    FragC early, late;

    DEVICE void add(const FragA& x) {
      early = mma_m16n8k16<Input>(x, x.block[0], x.block[2], early);
      late = mma_m16n8k16<Input>(x, x.block[1], x.block[3], late);
    }

    DEVICE float by_token() const {
      return diagonal([&](int i) { return i ? late.bottom : early.top; });
    }
  };

  static DEVICE void add_block(Triangles& products, int i, int j, const FragA& e, const FragA& q, const FragA& k) {
    const FragA erasers_over_queries = {e.block[i], q.block[i], e.block[i + 2], q.block[i + 2]};
    products.block[i][j] = mma_m16n8k16<bf16>(erasers_over_queries, k.block[j], k.block[j + 2], products.block[i][j]);
  }

  // Returns the gates in fp16, and in `total` the fp32 sum of channel lane_row() + 8 (lane() % 2).
  DEVICE FragA activate(const DecayGate& gate, const FloatFragA& raw, int channel, float& total) const {
    FragA gates;
    float partial[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float bias = (scratch_.biases + lane_row())[channel + 8 * half];
      const float2 early = {gate(raw.block[2 * half].x, bias), gate(raw.block[2 * half].y, bias)};
      const float2 late = {gate(raw.block[2 * half + 1].x, bias), gate(raw.block[2 * half + 1].y, bias)};
      gates.block[2 * half] = cvt_satfinite_f16x2(early);
      gates.block[2 * half + 1] = cvt_satfinite_f16x2(late);
      partial[half] = (early.x + early.y) + (late.x + late.y);
    }
    const bool odd = lane() % 2;
    total = (odd ? partial[1] : partial[0]) + __shfl_xor_sync(kFullMask, odd ? partial[0] : partial[1], 1);
    total += __shfl_xor_sync(kFullMask, total, 2);
    return gates;
  }

  DEVICE FragA erasers(const FragA& k, KeyTiles& tiles, const LaneRow<KeyTiles>& row) const {
    if constexpr (!kChannelGates) return k;
    FragA e;
    if constexpr (kSame<Input, bf16> && kSame<Beta, bf16> && !kRawBeta) {
      const FragA beta = ldmatrix(EraseTile::row(tiles, row));
#pragma unroll
      for (int b = 0; b < 4; ++b) e.block[b] = mul_bf16x2(k.block[b], beta.block[b]);
    } else {
      const FloatFragA beta = EraseTile::load<false>(tiles, row);
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        const float2 gate = {params_.scalars.erase_gate(beta.block[b].x), params_.scalars.erase_gate(beta.block[b].y)};
        e.block[b] = pack<Input>(unpack<Input>(k.block[b]) * gate);
      }
    }
    return e;
  }

  // The corner block is anchored between its rows and its columns, so both factors are at most 1. Each diagonal
  // block is anchored in its middle. Flooring its gates at 2^-24 holds its factors to 2^96, and adds at most 2^-24
  // to a decay that should be smaller still.
  static DEVICE void add_steep(Triangles& products, const FragA& e, const FragA& q, const FragA& k, FragA gates) {
    const auto to_boundary = [](int i, int j) { return i / 8 == j / 8 && (i >= 8) == (j <= i); };
    const FloatFragA across = exp2_of(sums(selection(to_boundary), gates));
    add_block(products, 1, 0, scaled(e, across), scaled(q, across), scaled(k, across));

    constexpr float kFloor = kBlockFloor * kGateScale;
#pragma unroll
    for (u32& block : gates.block) block = max_nan_f16x2(block, pack<f16>({kFloor, kFloor}));
    const FloatFragA exponents =
        sums(selection([](int i, int j) { return int(j <= i) - int(j < i / 8 * 8 + 4); }), gates);
    const FloatFragA rows = exp2_of(exponents), columns = exp2_of(exponents, -1.f);
#pragma unroll
    for (int i = 0; i < 2; ++i) add_block(products, i, i, scaled(e, rows), scaled(q, rows), scaled(k, columns));
  }

  // A matrix that adds up gates: token i's sum takes token j's gate weight(i, j) times.
  template <class F> static DEVICE FragA selection(F weight) {
    FragA matrix;
#pragma unroll
    for (int b = 0; b < 4; ++b)
      matrix.block[b] =
          pack<f16>(tabulate([&](int i, int j) { return weight(i + b % 2 * 8, j + b / 2 * 8) / kGateScale; }));
    return matrix;
  }

  // Tensor cores do the prefix sum, and turn the transposed gates into the layout of q and k on the way.
  static DEVICE FloatFragA sums(const FragA& selection, const FragA& gates) {
    const FragC left = mma_m16n8k16<f16>(selection, gates.block[0], gates.block[1]);
    const FragC right = mma_m16n8k16<f16>(selection, gates.block[2], gates.block[3]);
    return {left.top, left.bottom, right.top, right.bottom};
  }

  static DEVICE FloatFragA exp2_of(FloatFragA x, float sign = 1.f) {
#pragma unroll
    for (float2& block : x.block) block = ex2_approx(block * sign);
    return x;
  }

  static DEVICE FragA scaled(FragA x, const FloatFragA& factors) {
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      if constexpr (kSame<Input, bf16>) x.block[b] = mul_bf16x2(x.block[b], pack<bf16>(factors.block[b]));
      else x.block[b] = pack<bf16>(unpack<Input>(x.block[b]) * factors.block[b]);
    }
    return x;
  }

  const Params& params_;
  PreparerScratch& scratch_;
  FragA up_to_;
};
