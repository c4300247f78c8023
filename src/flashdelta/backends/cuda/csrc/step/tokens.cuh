// Brings a tile of tokens into shared memory and activates it. Warps 0 to 2 take q, k and v, and warp 3 the gates.
//
// Each lane copies its channels of every token at once, and later rewrites them in place.
#pragma once

#include "conv.cuh"
#include "decay.cuh"
#include "norm.cuh"

// The inputs that are loaded into registers and not into shared memory. Lane t takes the scalars of token t.
struct TokenLoads {
  Taps taps;
  Rate log_rate;
  Bias biases[kLaneChannels];
  Gate gate;
  Beta beta;
  SnapshotSlot snapshot_slot;
};

DEVICE Channels& cell(Token& token, const Place& place) {
  return token.vectors[place.warp].at(place.warp < 2 ? key_place() : lane());
}

DEVICE void* copy_target(Token& token, const Place& place) {
  return kConv ? static_cast<void*>(&token.inputs[place.warp][lane()]) : &cell(token, place);
}

// A tile of a tree need not hold a token's ancestors, so for a convolution each token brings its own copies.
DEVICE void fetch_nodes(const Input* sequence, Stride stride, const Place& place, Shared& shared,
                        const TokenTile& tile) {
#pragma unroll 1
  for (int t = 0; t < tile.count; ++t) {
    const Node node = tile.node(t);
    Token& token = shared.tokens[t];
#pragma unroll
    for (int back = 0; back < (kConv ? kWidth : 1); ++back) {
      void* target = back ? &token.inputs[3 * back + place.warp][lane()] : copy_target(token, place);
      if (node.steps[back] >= 0)
        fetch_channels(target, sequence + u64(u32(node.steps[back])) * stride, dim_of(place.warp));
    }
  }
}

DEVICE TokenLoads fetch_tokens(const Params& params, const Place& place, Shared& shared, const TokenTile& tile) {
  TokenLoads loads = {};
  const u32 head = place.head;
  if (place.warp < 3) {
    const Strides strides = params.vector_strides[place.warp];
    const Input* first =
        params.vectors[place.warp] + strides(tile.token, place.warp < 2 ? place.key_head(params) : head);
#pragma unroll 1
    for (int t = 0; !kTree && t < tile.count; ++t, first += strides.outer)
      fetch_channels(copy_target(shared.tokens[t], place), first, dim_of(place.warp));
    if constexpr (kTree) fetch_nodes(first - u64(tile.first) * strides.outer, strides.outer, place, shared, tile);
    if constexpr (kConv) loads.taps = fetch_taps(params, place);
  } else if (place.warp == 3) {
#pragma unroll 1
    for (int t = 0; kChannelDecay && t < tile.count; ++t) {
      Token& token = shared.tokens[t];
      fetch_channels(&token.decay.own(), params.g + params.g_strides(tile.at(t), head), kKeyDim);
      if constexpr (kChannelGates) {
        fetch_channels(&token.erase.own(), params.beta + params.beta_strides(tile.at(t), head), kKeyDim);
        fetch_channels(&token.write.own(), params.w + params.w_strides(tile.at(t), head), kValueDim);
      }
    }
    if (params.A_log) loads.log_rate = params.A_log[head];
#pragma unroll
    for (int i = 0; i < (kChannelDecay ? kLaneChannels : 1); ++i)
      if (params.dt_bias && (!kChannelDecay || has_channels(kKeyDim)))
        loads.biases[i] = (params.dt_bias + (kChannelDecay ? head * kKeyDim + kLaneChannels * lane() : head))[i];
    if (lane() < tile.count) {
      if constexpr (!kChannelDecay) loads.gate = params.g[params.g_strides(tile.at(lane()), head)];
      if constexpr (!kChannelGates) loads.beta = params.beta[params.beta_strides(tile.at(lane()), head)];
      // The sequence has not been checked yet, and may be longer than its table.
      if (kHas<SnapshotSlot> && tile.first + lane() < params.longest_sequence)
        loads.snapshot_slot = params.snapshot_slots[params.snapshot_slots_strides(place.sequence, tile.step(lane()))];
    }
  }
  fetch_norm_inputs(params, place, shared, tile);
  return loads;
}

// The sums of several tokens hide each other's latency.
template <int kAtOnce> DEVICE void activate_vectors(const Params& params, const Place& place, Shared& shared,
                                                    const TokenTile& tile, const Taps& taps) {
  Convolution convolve(taps, place, shared);
  cp_async_wait_all();
#pragma unroll 1
  for (int first = 0; first < tile.count; first += kAtOnce) {
    Channels vectors[kAtOnce];
    float squares[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int t = min(first + i, tile.count - 1);
      if constexpr (kTree) convolve.follow_ancestors(place, shared, tile, t);
      vectors[i] = convolve(widen_cell<Input>(copy_target(shared.tokens[t], place)));
      squares[i] = vectors[i].dot(vectors[i]);
    }
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
#pragma unroll
      for (float& sum : squares) sum += __shfl_xor_sync(kFullMask, sum, distance);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float norm = params.scalars.inverse_norm(squares[i]);
      const float factor = place.warp == 0 ? norm * params.scalars.scale : place.warp == 1 ? norm : 1.f;
      if (first + i < tile.count) cell(shared.tokens[first + i], place) = vectors[i] * factor;
    }
  }
}

DEVICE void activate_gates(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                           const TokenTile& tile, const TokenLoads& loads) {
  const DecayRate rate(to_float(loads.log_rate));
  bool grows = false;
  if (lane() < tile.count) {
    Token& token = shared.tokens[tile.lane_token()];
    token.strength = params.scalars.erase_gate(to_float(loads.beta));
    if constexpr (kSnapshots)
      token.snapshot = snapshot_index(params, place, seq, tile.step(lane()), loads.snapshot_slot);
    if constexpr (!kChannelDecay) {
      const float decay = log2_decay(params, to_float(loads.gate) + to_float(loads.biases[0]), rate);
      token.log2_decay[0] = decay, token.decay.cells[0].at[0] = encode_decay(decay);
      grows = decay > 0.f;
    }
  }

  cp_async_wait_all();
#pragma unroll 1
  for (int t = 0; kChannelDecay && t < tile.count; ++t) {
    Token& token = shared.tokens[t];
    const Channels gates = widen_cell<Gate>(&token.decay.own());
    const Channels decays =
        Channels::of([&](int i) { return log2_decay(params, gates.at[i] + to_float(loads.biases[i]), rate); });
    token.decay.own() = decays.map([](float x) { return encode_decay(x); });
    for (const float decay : decays.at) grows |= decay > 0.f;
    if constexpr (kRecords) token.log2_decay.own() = decays;
    if constexpr (kChannelGates) {
      token.erase.own() =
          widen_cell<Beta>(&token.erase.own()).map([&](float x) { return params.scalars.erase_gate(x); });
      token.write.own() = widen_cell<Write>(&token.write.own()).map([](float x) { return write_gate(x); });
    }
  }
  if (kActivatedDecay && grows) report(params, kPositiveDecay, place.sequence);
}

template <int kAtOnce> DEVICE void activate_tokens(const Params& params, const Place& place, const Sequence& seq,
                                                   Shared& shared, const TokenTile& tile, const TokenLoads& loads) {
  if (place.warp < 3) activate_vectors<kOneToken ? 1 : kAtOnce>(params, place, shared, tile, loads.taps);
  else if (place.warp == 3) activate_gates(params, place, seq, shared, tile, loads);
}
