// Between the two passes of a split: composes summaries into the state at each cut, and turns the queue over.
//
// A CTA takes 16 value rows of a state, and each of its warps 16 keys of the result.
#pragma once

#include "../vector.cuh"
#include "fragment.cuh"
#include "params.cuh"

constexpr int kChainWarps = kKeyDim / 16, kChainSlices = kValueDim / 16;

// One link's rows are read while the next one's are written. The padding keeps rows in different banks.
struct ChainShared { alignas(16) float rows[2][16][kKeyDim + 16]; };

// sum + a b^T, from three tf32 products. A slow decay is a factor so near 1 that one would lose it.
DEVICE FragC add_product(const FragC& a, float2 b, FragC sum) {
  const auto high = [](float2 x) { return float2{cvt_tf32(x.x), cvt_tf32(x.y)}; };
  const FragC a_high = {high(a.top), high(a.bottom)};
  const float2 b_high = high(b);
  return mma_m16n8k8_tf32(a_high, b_high, sum) +
         mma_m16n8k8_tf32(a - a_high, b_high, mma_m16n8k8_tf32(a_high, b - b_high));
}

extern "C" __global__ void __launch_bounds__(32 * kChainWarps, 2) prefill_chain(const __grid_constant__ Params params) {
  ChainShared& shared = static_shared_memory<ChainShared>();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  Queue& queue = *params.queue;
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    queue.first_job = kFirstJobsEach * params.workers, queue.jobs = queue.second_jobs;
    queue.sequences = queue.paddings = queue.claimed = 0;
  }

  const int first_key = threadIdx.x / 32 * 16, column = first_key + lane_column(), depth = lane() % 4 * 4;
  const int own = (blockIdx.x % kChainSlices * 16 + lane_row()) * kKeyDim + column;
  const auto for_each_pair = [](FragC(&sums)[2], float* first, int row_length, auto visit) {
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      visit(sums[b].top, *reinterpret_cast<float2*>(first + 8 * b));
      visit(sums[b].bottom, *reinterpret_cast<float2*>(first + 8 * b + 8 * row_length));
    }
  };
  const auto load = [](float2& held, float2& stored) { held = stored; };
  const auto store = [](float2& held, float2& stored) { stored = held; };

  int buffer = 0;
  for (int index = blockIdx.x / kChainSlices; index < queue.links; index += gridDim.x / kChainSlices) {
    const Link link = params.links[index];
    FragC state[2];
    for_each_pair(state, partial_state(params, link.first) + own, kKeyDim, load);
#pragma unroll 1
    for (int partial = link.first + 1; partial < link.first + 2 * link.summaries; partial += 2, buffer ^= 1) {
      // A transition is stored transposed. A lane takes four neighbouring keys of it, and so of the state too.
      const float* transition = partial_state(params, partial + 1) + (first_key + lane_row()) * kKeyDim + depth;
      Quad columns[2][kKeyDim / 16];
#pragma unroll
      for (int i = 0; i < 2 * kKeyDim / 16; ++i)
        columns[i % 2][i / 2] = *reinterpret_cast<const Quad*>(transition + i % 2 * 8 * kKeyDim + i / 2 * 16);
      auto& rows = shared.rows[buffer];
      for_each_pair(state, &rows[lane_row()][column], kKeyDim + 16, store);
      for_each_pair(state, partial_state(params, partial) + own, kKeyDim, load);
      __syncthreads();
#pragma unroll
      for (int k = 0; k < kKeyDim / 16; ++k) {
        const Quad top = reinterpret_cast<Quad&>(rows[lane_row()][16 * k + depth]);
        const Quad bottom = reinterpret_cast<Quad&>(rows[lane_row() + 8][16 * k + depth]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto pair = [&](const Quad& x) { return float2{x.at[i / 2 * 2], x.at[i / 2 * 2 + 1]}; };
          state[i % 2] = add_product({pair(top), pair(bottom)}, pair(columns[i % 2][k]), state[i % 2]);
        }
      }
      for_each_pair(state, partial_state(params, partial) + own, kKeyDim, store);
    }
  }
}
