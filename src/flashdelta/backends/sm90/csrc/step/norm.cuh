// The output's way to device memory. With a norm, every block of a head sends its rows to the first, which finishes.
#pragma once

#include "locate.cuh"
#include "shared.cuh"

DEVICE Output* output_at(const Params& params, const Place& place, int token) {
  return params.out + params.out_strides(token, place.head);
}

DEVICE void zero_padding(const Params& params, const Place& place, const Row& row) {
#pragma unroll 1
  for (int token = row.first + place.share * kWarps + place.warp; token < row.start; token += kShares * kWarps)
    store_channels(output_at(params, place, token), Quad{});
}

DEVICE void fetch_norm_inputs(const Params& params, const Place& place, Shared& shared, const Batch& batch) {
  if (!kNorm || place.share > 0) return;
  fetch_channels(&shared.norm_weight[place.warp].own(), params.norm_weight);
#pragma unroll 1
  for (int step = place.warp; step < batch.count; step += kWarps)
    fetch_channels(&shared.tokens[step].gate.own(),
                   params.norm_gate + params.gate_strides(batch.token + step, place.head));
}

DEVICE void emit(const Params& params, const Place& place, Shared& shared, int token, int step, int value,
                 float output) {
  if constexpr (!kNorm) output_at(params, place, token)[value] = from_float<Output>(output);
  else if constexpr (kShares == 1) shared.tokens[step].output[value] = output;
  else st_async(shared.tokens[step].output[value], output, shared.outputs_landed, kConv ? blockIdx.x - place.share : 0);
}

DEVICE void finish_norm(const Params& params, const Place& place, const Row& row, Shared& shared, const Batch& batch,
                        int lap) {
  if (!kNorm || place.share > 0) return;
  cp_async_wait_all();
  if constexpr (kShares == 1) {
    __syncthreads();
  } else {
    if (threadIdx.x == 0) mbarrier_arrive_expect_tx(shared.outputs_landed, batch.count * kDim * sizeof(float));
    mbarrier_wait(shared.outputs_landed, lap % 2);
  }
  const Quad weight = fetched<NormWeight>(&shared.norm_weight[place.warp].own());
#pragma unroll 1
  for (int step = place.warp; step < batch.count; step += kWarps) {
    Token& token = shared.tokens[step];
    const Quad raw = token.output.own();
    const Quad gate =
        fetched<NormGate>(&token.gate.own()).map([&](float z) { return sigmoid(z) * (params.norm_silu ? z : 1.f); });
    const float scale = rsqrt_approx(warp_sum(raw.dot(raw)) * (1.f / kDim) + params.norm_eps);
    store_channels(output_at(params, place, batch.token + step), row.is_muted() ? Quad{} : raw * scale * weight * gate);
  }
}
