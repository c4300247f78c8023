// Brings a batch of tokens into shared memory and activates it. Warps 0 to 2 take q, k and v, and warp 3 the gates.
//
// Each lane copies its channels of every token at once, and later rewrites them in place.
#pragma once

#include "conv.cuh"
#include "decay.cuh"
#include "norm.cuh"

// What goes to registers instead, as it was loaded. A lane takes the scalars of one token.
struct Fetched {
  Taps taps;
  Rate log_rate;
  Bias biases[4];
  Gate gate;
  Beta beta;
  SnapshotSlot snapshot_slot;
};

DEVICE Quad& cell(Token& token, const Place& place) {
  return token.vectors[place.warp].cells[place.warp < 2 ? key_cell() : lane()];
}

DEVICE void* landing(Token& token, const Place& place) {
  return kConv ? static_cast<void*>(&token.inputs[place.warp][lane()]) : &cell(token, place);
}

DEVICE Fetched fetch_tokens(const Params& params, const Place& place, Shared& shared, const Batch& batch) {
  Fetched fetched = {};
  const u32 head = place.head;
  if (place.warp < 3) {
    const ShortStrides strides = params.vector_strides[place.warp];
    const Input* first = params.vectors[place.warp] + strides(batch.token, place.warp < 2 ? place.key_head : head);
#pragma unroll 1
    for (int step = 0; step < batch.count; ++step, first += strides.outer)
      fetch_channels(landing(shared.tokens[step], place), first);
    if constexpr (kConv) fetched.taps = fetch_taps(params, place);
  } else if (place.warp == 3) {
#pragma unroll 1
    for (int step = 0; kChannelDecay && step < batch.count; ++step) {
      Token& token = shared.tokens[step];
      fetch_channels(&token.decay.own(), params.g + params.g_strides(batch.token + step, head));
      if constexpr (kChannelGates) {
        fetch_channels(&token.erase.own(), params.beta + params.beta_strides(batch.token + step, head));
        fetch_channels(&token.write.own(), params.w + params.w_strides(batch.token + step, head));
      }
    }
    if (params.A_log) fetched.log_rate = params.A_log[head];
#pragma unroll
    for (int i = 0; i < (kChannelDecay ? 4 : 1); ++i)
      if (params.dt_bias) fetched.biases[i] = (params.dt_bias + (kChannelDecay ? head * kDim + 4 * lane() : head))[i];
    if (lane() < batch.count) {
      if constexpr (!kChannelDecay) fetched.gate = params.g[params.g_strides(batch.token + lane(), head)];
      if constexpr (!kChannelGates) fetched.beta = params.beta[params.beta_strides(batch.token + lane(), head)];
      // The row has not been checked yet, and may be longer than its table.
      if (kHas<SnapshotSlot> && batch.first + lane() < params.longest_row)
        fetched.snapshot_slot = params.snapshot_slots[params.snapshot_slot_strides(place.row, batch.first + lane())];
    }
  }
  fetch_norm_inputs(params, place, shared, batch);
  return fetched;
}

template <bool kFirstBatch>
DEVICE void activate_vectors(const Params& params, const Place& place, const Row& row, Shared& shared,
                             const Batch& batch, const Taps& taps) {
  if constexpr (kConv && kFirstBatch) load_window(params, place, row, shared);
  Convolution convolve(taps, place, shared);
  cp_async_wait_all();
#pragma unroll kUnroll
  for (int step = 0; step < batch.count; ++step) {
    const Quad x = convolve(fetched<Input>(landing(shared.tokens[step], place)));
    const float norm = params.scalars.inverse_norm(warp_sum(x.dot(x)));
    const float factor = place.warp == 0 ? norm * params.scalars.scale : place.warp == 1 ? norm : 1.f;
    cell(shared.tokens[step], place) = x * factor;
  }
}

DEVICE void activate_gates(const Params& params, const Place& place, const Row& row, Shared& shared, const Batch& batch,
                           const Fetched& raw) {
  const DecayRate rate(to_float(raw.log_rate));
  bool grows = false;
  if (lane() < batch.count) {
    Token& token = shared.tokens[lane()];
    token.strength = params.scalars.erase_gate(to_float(raw.beta));
    if constexpr (kSnapshots)
      token.snapshot = snapshot_place(params, place, row, batch.first + lane(), raw.snapshot_slot);
    if constexpr (!kChannelDecay) {
      const float decay = log2_decay(params, to_float(raw.gate) + to_float(raw.biases[0]), rate);
      token.log2_decay[0] = decay, token.decay.cells[0].at[0] = encode_decay(decay);
      grows = decay > 0.f;
    }
  }

  cp_async_wait_all();
#pragma unroll 1
  for (int step = 0; kChannelDecay && step < batch.count; ++step) {
    Token& token = shared.tokens[step];
    const Quad gates = fetched<Gate>(&token.decay.own());
    const Quad decays =
        Quad::of([&](int i) { return log2_decay(params, gates.at[i] + to_float(raw.biases[i]), rate); });
    token.decay.own() = decays.map([](float x) { return encode_decay(x); });
    for (const float decay : decays.at) grows |= decay > 0.f;
    if constexpr (kJournal) token.log2_decay.own() = decays;
    if constexpr (kChannelGates) {
      token.erase.own() = fetched<Beta>(&token.erase.own()).map([&](float x) { return params.scalars.erase_gate(x); });
      token.write.own() = fetched<Write>(&token.write.own()).map([](float x) { return write_gate(x); });
    }
  }
  if (kActivatedDecay && grows) report(params, kPositiveDecay, place.row);
}

template <bool kFirstBatch = true>
DEVICE void activate_tokens(const Params& params, const Place& place, const Row& row, Shared& shared,
                            const Batch& batch, const Fetched& raw) {
  if (place.warp < 3) activate_vectors<kFirstBatch>(params, place, row, shared, batch, raw.taps);
  else if (place.warp == 3) activate_gates(params, place, row, shared, batch, raw);
}
