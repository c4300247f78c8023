// Writes the output. With a norm, a head's values come together in one CTA, which normalises and stores them. In a
// cluster they are sent to the head's first. Otherwise they go through device memory, to whichever ends last.
#pragma once

#include "locate.cuh"
#include "meeting.cuh"

DEVICE Output* output_at(const Params& params, const Place& place, int token) {
  return params.out + params.out_strides(token, place.head);
}

// The sequences that a prefill hands over are few of its tokens, so theirs goes by sequence.
DEVICE void place_unnormed(const Params& params, const Place& place, const Sequence& seq, Shared& shared) {
  if (!kGathersOutputs || threadIdx.x > 0) return;
  const i64 shift = params.route ? place.sequence * params.longest_sequence - seq.start : 0;
  shared.unnormed = params.unnormed + (shift * params.heads + place.head) * kValueDim;
}

DEVICE float* unnormed_at(const Params& params, Shared& shared, u32 token) {
  return shared.unnormed + u64(token) * (params.heads * kValueDim);
}

DEVICE void zero_padding(const Params& params, const Place& place, const Sequence& seq) {
#pragma unroll 1
  for (int token = seq.first + place.cta * kWarps + place.warp; token < seq.start; token += kCtasPerHead * kWarps)
    store_channels(output_at(params, place, token), kValueDim, Channels{});
}

DEVICE const NormGate* norm_gate_at(const Params& params, const Place& place, int token) {
  return params.norm_gate + params.norm_gate_strides(token, place.head);
}

DEVICE void fetch_norm_inputs(const Params& params, const Place& place, Shared& shared, const TokenTile& tile) {
  if (!kNormsTiles || place.cta > 0) return;
  fetch_channels(&shared.norm_weight[place.warp].own(), params.norm_weight, kValueDim);
#pragma unroll 1
  for (int t = place.warp; t < tile.count; t += kWarps)
    fetch_channels(&shared.tokens[t].gate.own(), norm_gate_at(params, place, tile.at(t)), kValueDim);
}

DEVICE void write_output(const Params& params, const Place& place, Shared& shared, int token, int t, int value,
                         float output) {
  if constexpr (!kNorm) {
    output_at(params, place, token)[value] = from_float<Output>(output);
  } else if constexpr (kGathersOutputs) {
    unnormed_at(params, shared, token)[value] = output;
  } else if constexpr (kSendsOutputs) {
    const u32 first_rank = kConv ? cluster_ctarank() / kCtasPerHead * kCtasPerHead : 0;
    st_async(shared.tokens[t].output[value], output, shared.outputs_landed, first_rank);
  } else {
    shared.tokens[t].output[value] = output;
  }
}

// Of four neighbouring values.
DEVICE void write_outputs(const Params& params, const Place& place, Shared& shared, int token, int t, int cell,
                          const Quad& outputs) {
  if constexpr (!kNorm) {
    reinterpret_cast<PackedQuad<Output>*>(output_at(params, place, token))[cell] = PackedQuad<Output>::of(outputs);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) write_output(params, place, shared, token, t, 4 * cell + i, outputs.at[i]);
  }
}

DEVICE Channels normalised(const Params& params, const Sequence& seq, const Channels& raw, const Channels& weight,
                           const Channels& raw_gate) {
  const Channels gate = raw_gate.map([&](float z) { return sigmoid(z) * (params.norm_silu ? z : 1.f); });
  const float scale = rsqrt_approx(warp_sum(raw.dot(raw)) * (1.f / kValueDim) + params.norm_eps);
  return seq.is_muted() ? Channels{} : raw * scale * weight * gate;
}

DEVICE void normalise_sequence(const Params& params, const Place& place, const Sequence& seq, Shared& shared) {
  const Channels weight = load_channels(params.norm_weight, kValueDim);
  if (!finish_writing(params, place, shared)) return;
#pragma unroll 1
  for (int token = seq.start + place.warp; token < seq.start + seq.length; token += kWarps) {
    const Channels raw = load_channels(unnormed_at(params, shared, token), kValueDim);
    const Channels gate = load_channels(norm_gate_at(params, place, token), kValueDim);
    store_channels(output_at(params, place, token), kValueDim, normalised(params, seq, raw, weight, gate));
  }
}

DEVICE void finish_norm(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                        const TokenTile& tile, int tile_index, bool is_last) {
  if (kGathersOutputs && is_last) normalise_sequence(params, place, seq, shared);
  if (!kNormsTiles || place.cta > 0) return;
  cp_async_wait_all();
  if constexpr (kSendsOutputs) {
    if (threadIdx.x == 0) mbarrier_arrive_expect_tx(shared.outputs_landed, tile.count * kValueDim * sizeof(float));
    mbarrier_wait(shared.outputs_landed, tile_index % 2);
  } else {
    __syncthreads();
  }
  const Channels weight = widen_cell<NormWeight>(&shared.norm_weight[place.warp].own());
#pragma unroll 1
  for (int t = place.warp; t < tile.count; t += kWarps) {
    Token& token = shared.tokens[t];
    const Channels raw = has_channels(kValueDim) ? token.output.own() : Channels{};
    const Channels output = normalised(params, seq, raw, weight, widen_cell<NormGate>(&token.gate.own()));
    store_channels(output_at(params, place, tile.at(t)), kValueDim, output);
  }
}
