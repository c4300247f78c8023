// Brings a batch of tokens into shared memory and activates it. Warps 0 to 2 take q, k and v, and warp 3 the gates.
//
// Each lane copies its channels of every token at once, and then rewrites them in place.
#pragma once

#include "conv.cuh"
#include "decay.cuh"
#include "norm.cuh"

DEVICE void stage_vectors(const Params& params, const Place& place, const Row& row, Shared& shared, const Batch& batch) {
  const int role = place.warp, head = role < 2 ? place.key_head : place.head;
  const Strides strides = role == 0 ? params.q_strides : role == 1 ? params.k_strides : params.v_strides;
  const Input* first = (role == 0 ? params.q : role == 1 ? params.k : params.v) + strides(row.start + batch.first, head);
  const auto cell = [&](Token& token) { return role == 0 ? &token.query.own() : role == 1 ? &token.key.own() : &token.value.own(); };
  const auto landing = [&](Token& token) { return kConv ? static_cast<void*>(&token.inputs[role][lane()]) : cell(token); };

  Convolution convolve(params, place, row, shared, batch);
  for (int step = 0; step < batch.count; ++step) fetch_channels(landing(shared.tokens[step]), first + step * strides.outer);
  convolve.keep_window(place, shared);
  await_copies();
#pragma unroll 3
  for (int step = 0; step < batch.count; ++step) {
    const Quad x = convolve(fetched<Input>(landing(shared.tokens[step])));
    const float norm = params.scalars.inverse_norm(warp_sum(x.dot(x)));
    *cell(shared.tokens[step]) = x * (role == 0 ? norm * params.scalars.scale : role == 1 ? norm : 1.f);
  }
}

DEVICE void stage_gates(const Params& params, const Place& place, const Row& row, Shared& shared, const Batch& batch) {
  const int first = row.start + batch.first, head = place.head;
  for (int step = 0; kChannelDecay && step < batch.count; ++step) {
    Token& token = shared.tokens[step];
    fetch_channels(&token.decay.own(), params.g + params.g_strides(first + step, head));
    if constexpr (kChannelGates) {
      fetch_channels(&token.erase.own(), params.beta + params.beta_strides(first + step, head));
      fetch_channels(&token.write.own(), params.w + params.w_strides(first + step, head));
    }
  }
  const Rate log_rate = params.A_log ? params.A_log[head] : Rate{};
  const Bias head_bias = params.dt_bias && !kChannelDecay ? params.dt_bias[head] : Bias{};
  const Quad biases = params.dt_bias && kChannelDecay ? gather_channels(params.dt_bias + head * kDim) : Quad{};

  // A lane takes each token's scalars.
  const bool has_token = lane() < batch.count;
  const Gate gate = has_token && !kChannelDecay ? params.g[params.g_strides(first + lane(), head)] : Gate{};
  const Beta beta = has_token && !kChannelGates ? params.beta[params.beta_strides(first + lane(), head)] : Beta{};
  const SnapshotPlace snapshot = has_token && kSnapshots ? snapshot_place(params, place, row, batch.first + lane()) : SnapshotPlace{};
  const float rate = fast_exp2(kLog2E * to_float(log_rate));
  if (has_token) {
    Token& token = shared.tokens[lane()];
    token.strength = params.scalars.erase_gate(to_float(beta));
    token.snapshot_place = snapshot.place, token.snapshot_column = snapshot.column;
    if constexpr (!kChannelDecay) {
      token.log2_decay[0] = log2_decay(params, to_float(gate) + to_float(head_bias), rate);
      token.decay.cells[0].at[0] = encode_decay(token.log2_decay[0]);
    }
  }

  await_copies();
  for (int step = 0; kChannelDecay && step < batch.count; ++step) {
    Token& token = shared.tokens[step];
    const Quad raw = fetched<Gate>(&token.decay.own());
    const Quad decays = Quad::of([&](int i) { return log2_decay(params, raw.at[i] + biases.at[i], rate); });
    token.decay.own() = decays.map([](float x) { return encode_decay(x); });
    if constexpr (kJournal) token.log2_decay.own() = decays;
    if constexpr (kChannelGates) {
      token.erase.own() = fetched<Beta>(&token.erase.own()).map([&](float x) { return params.scalars.erase_gate(x); });
      token.write.own() = fetched<Write>(&token.write.own()).map([](float x) { return write_gate(x); });
    }
  }
}

DEVICE void stage_tokens(const Params& params, const Place& place, const Row& row, Shared& shared, const Batch& batch) {
  fetch_norm_inputs(params, place, row, shared, batch);
  if (place.warp < 3) stage_vectors(params, place, row, shared, batch);
  else if (place.warp == 3) stage_gates(params, place, row, shared, batch);
}
