// Chunks whose tokens nearly reflect the state, which the scan runs a token at a time in fp32.
//
// With beta near 2 a token flips the state along its key, and so erases none of the rounding errors of bf16 products.
// `triton/stepwise.py` has the same test.
#pragma once

#include "products.cuh"
#include "state.cuh"
#include "values.cuh"

// Whether a chunk's negative eigenvalues come near -1, or fairly near in most of what it writes. The arguments are
// per-token values.
DEVICE bool reflects(float erasure, float log2_decay) {
  if (__all_sync(kFullMask, erasure <= 1.f)) return false;
  const float survives = fmaxf(erasure - 1.f, 0.f) * ex2_approx(log2_decay);
  const float fourth = (survives * survives) * (survives * survives), sixteenth = (fourth * fourth) * (fourth * fourth);
  return (warp_sum(sixteenth) > 0.5f * (32 / kChunk)) | (warp_sum(fourth - 0.07f * erasure * erasure) > 0.f);
}

// One token's vector over keys, spread over a warp. Of two of the state's blocks, a lane holds its own columns.
struct WarpVector {
  float2 pairs[2];

  // A gate that has no channels is the same in every lane, also in those beyond the last key.
  template <bool kHasChannels = true, class F> static DEVICE WarpVector of(F entry) {
    const int first = kHasChannels ? 16 * lane_row() + lane_column() : 0;
    if (first >= kKeyDim && kKeyDim < 32 * 4) return {};
    return {entry(first), entry(first + 1), entry(first + 8), entry(first + 9)};
  }
  template <class T> static DEVICE WarpVector load(const T* head) {
    return of([&](int channel) { return to_float(head[channel]); });
  }

  DEVICE float2 block(int b) const {
    const int holder = b / 2 * 4 + lane() % 4;
    return {shfl(pairs[b % 2].x, holder), shfl(pairs[b % 2].y, holder)};
  }
  DEVICE float squares() const {
    const float2 sums = pairs[0] * pairs[0] + pairs[1] * pairs[1];
    return warp_sum(sums.x + sums.y);
  }
};

// The products of this lane's top and bottom rows with a vector.
DEVICE float2 read_state(const State& state, const WarpVector& vector) {
  FragC sums = {};
#pragma unroll
  for (int b = 0; b < kKeyDim / 8; ++b) sums = sums + scale_columns(state[b], vector.block(b));
  float2 rows = {sums.top.x + sums.top.y, sums.bottom.x + sums.bottom.y};
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2)
    rows = rows + float2{__shfl_xor_sync(kFullMask, rows.x, distance), __shfl_xor_sync(kFullMask, rows.y, distance)};
  return rows;
}

// A decay factor minus 1. The factor itself would round the same way at every token.
DEVICE float decay_change(float log2_factor) {
  const float x = log2_factor * (1 / kLog2E);
  return fabsf(x) < 0x1p-6f ? x + x * x * (1 / 2.f + x * (1 / 6.f)) : ex2_approx(log2_factor) - 1.f;
}

// Calls visit(top, bottom) on one token's entries, in the lanes that hold them.
template <class F> DEVICE void at_token(Tokens& x, int token, F visit) {
  const int column = token - lane_column();
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    if (column == 8 * b) visit(x.block[b].top.x, x.block[b].bottom.x);
    if (column == 8 * b + 1) visit(x.block[b].top.y, x.block[b].bottom.y);
  }
}

// The preparer has rounded the tiles of q, k and g, so those come from device memory again. Each token's output
// replaces its values in `x`.
DEVICE void run_tokens(State& state, Tokens& x, const Params& params, const Job& job, const Chunk& chunk) {
  const DecayGate gate(params, job.band.head(), 1.f);
  const Scalars& scalars = params.scalars;
  const int key_head = job.band.head() / params.group;
#pragma unroll 1
  for (int t = 0; t < chunk.count; ++t) {
    const int token = chunk.token + t;
    const WarpVector key = kExactKeys ? WarpVector::load(exact_key(params, token, key_head))
                                      : WarpVector::load(params.k + params.k_strides(token, key_head));
    const WarpVector query = WarpVector::load(params.q + params.q_strides(token, key_head));
    const Gate* g = params.g + params.g_strides(token, job.band.head());
    const Beta* beta = params.beta + params.beta_strides(token, job.band.head());
    const WarpVector change = WarpVector::of<kChannelDecay>([&](int channel) {
      const float bias = gate.bias(params, job.band.head(), kChannelDecay ? channel : 0);
      return decay_change(gate(to_float(g[kChannelDecay ? channel : 0]), bias));
    });
    const WarpVector erase = WarpVector::of<kChannelGates>(
        [&](int channel) { return scalars.erase_gate(to_float(beta[kChannelGates ? channel : 0])); });
    float2 held = {};
    at_token(x, t, [&](float& top, float& bottom) { held = {top, bottom}; });
    const int holder = lane() / 4 * 4 + t % 8 / 2;
    const float2 values = float2{shfl(held.x, holder), shfl(held.y, holder)} * (kChannelGates ? 1.f : erase.pairs[0].x);

#pragma unroll
    for (int b = 0; b < kKeyDim / 8; ++b)
      state[b] = state[b] + scale_columns(state[b], kChannelDecay ? change.block(b) : change.pairs[0]);
    // An approximate norm would stretch the state the same way at every reflection, so this divides.
    const float squares = key.squares(), divisor = scalars.l2norm ? squares + kL2Epsilon : 1.f;
    const float2 erased = read_state(state, {key.pairs[0] * erase.pairs[0], key.pairs[1] * erase.pairs[1]});
    const float2 update = values * scalars.inverse_norm(squares) - float2{erased.x / divisor, erased.y / divisor};
#pragma unroll
    for (int b = 0; b < kKeyDim / 8; ++b) {
      const float2 columns = key.block(b);
      state[b] = state[b] + FragC{columns * update.x, columns * update.y};
    }

    const float2 read = read_state(state, query) * (scalars.inverse_norm(query.squares()) * scalars.scale);
    at_token(x, t, [&](float& top, float& bottom) { top = read.x, bottom = read.y; });
  }
}
