// Writes the output. With a norm, a head's CTAs send their values to its first CTA, which normalises and stores them.
#pragma once

#include "locate.cuh"
#include "shared.cuh"

DEVICE Output* output_at(const Params& params, const Place& place, int token) {
  return params.out + params.out_strides(token, place.head);
}

DEVICE void zero_padding(const Params& params, const Place& place, const Sequence& seq) {
#pragma unroll 1
  for (int token = seq.first + place.cta * kWarps + place.warp; token < seq.start; token += kCtasPerHead * kWarps)
    store_channels(output_at(params, place, token), Quad{});
}

DEVICE void fetch_norm_inputs(const Params& params, const Place& place, Shared& shared, const TokenTile& tile) {
  if (!kNorm || place.cta > 0) return;
  fetch_channels(&shared.norm_weight[place.warp].own(), params.norm_weight);
#pragma unroll 1
  for (int t = place.warp; t < tile.count; t += kWarps)
    fetch_channels(&shared.tokens[t].gate.own(), params.norm_gate + params.norm_gate_strides(tile.at(t), place.head));
}

DEVICE void write_output(const Params& params, const Place& place, Shared& shared, int token, int t, int value,
                         float output) {
  const u32 first_rank = kConv ? cluster_ctarank() / kCtasPerHead * kCtasPerHead : 0;
  if constexpr (!kNorm) output_at(params, place, token)[value] = from_float<Output>(output);
  else if constexpr (kCtasPerHead == 1) shared.tokens[t].output[value] = output;
  else st_async(shared.tokens[t].output[value], output, shared.outputs_landed, first_rank);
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

DEVICE void finish_norm(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                        const TokenTile& tile, int tile_index) {
  if (!kNorm || place.cta > 0) return;
  cp_async_wait_all();
  if constexpr (kCtasPerHead == 1) {
    __syncthreads();
  } else {
    if (threadIdx.x == 0) mbarrier_arrive_expect_tx(shared.outputs_landed, tile.count * kValueDim * sizeof(float));
    mbarrier_wait(shared.outputs_landed, tile_index % 2);
  }
  const Quad weight = widen_cell<NormWeight>(&shared.norm_weight[place.warp].own());
#pragma unroll 1
  for (int t = place.warp; t < tile.count; t += kWarps) {
    Token& token = shared.tokens[t];
    const Quad raw = token.output.own();
    const Quad gate =
        widen_cell<NormGate>(&token.gate.own()).map([&](float z) { return sigmoid(z) * (params.norm_silu ? z : 1.f); });
    const float scale = rsqrt_approx(warp_sum(raw.dot(raw)) * (1.f / kValueDim) + params.norm_eps);
    store_channels(output_at(params, place, tile.at(t)), seq.is_muted() ? Quad{} : raw * scale * weight * gate);
  }
}
