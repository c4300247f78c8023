// Between the two passes of a split: composes summaries into the state at each cut, copies states, and turns the queue
// over.
//
// A CTA takes 16 value rows of a state, and each of its warps 16 keys of the result.
#pragma once

#include "../vector.cuh"
#include "state.cuh"

constexpr int kChainWarps = kKeyDim / 16, kChainSlices = kValueDim / 16;

struct ChainShared {
  Quad next_columns[kKeyDim / 8][32 * kChainWarps];  // each thread's own part of the next transition
  // One link's rows are read while the next one's are written. The padding keeps rows in different banks.
  float rows[2][16][kKeyDim + 16];
};
static_assert(sizeof(ChainShared) == CHAIN_SHARED_BYTES);

// A sum of products a b^T, each from three in tf32. A slow decay is a factor so near 1 that one would lose it.
struct SplitSum {
  FragC high, low = {};

  DEVICE void add(const FragC& a, float2 b) {
    const auto rounded = [](float2 x) { return float2{cvt_tf32(x.x), cvt_tf32(x.y)}; };
    const FragC a_high = {rounded(a.top), rounded(a.bottom)};
    const float2 b_high = rounded(b);
    high = mma_m16n8k8_tf32(a_high, b_high, high);
    low = mma_m16n8k8_tf32(a - a_high, b_high, mma_m16n8k8_tf32(a_high, b - b_high, low));
  }
};

// A warp's 16 keys of 16 value rows.
struct Patch {
  FragC block[2];

  template <class F> DEVICE void for_each_pair(float* first, int row_length, F visit) {
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      visit(block[b].top, *reinterpret_cast<float2*>(first + 8 * b));
      visit(block[b].bottom, *reinterpret_cast<float2*>(first + 8 * b + 8 * row_length));
    }
  }
  DEVICE void load(float* first) {
    for_each_pair(first, kKeyDim, [](float2& held, float2& stored) { held = stored; });
  }
  DEVICE void store(float* first, int row_length) {
    for_each_pair(first, row_length, [](float2& held, float2& stored) { stored = held; });
  }
};

// Turns each N of one head into the state after its part.
DEVICE void compose(const Params& params, const Link& link, ChainShared& shared) {
  const int first_key = threadIdx.x / 32 * 16, column = first_key + lane_column(), depth = lane() % 4 * 4;
  const int own = (blockIdx.x % kChainSlices * 16 + lane_row()) * kKeyDim + column;
  // A transition is stored transposed. A lane takes four neighbouring keys of it, and so of the state too.
  Patch state, local;
  const auto fetch_summary = [&](int partial) {
    const float* first = partial_state(params, partial + 1) + (first_key + lane_row()) * kKeyDim + depth;
#pragma unroll
    for (int i = 0; i < kKeyDim / 8; ++i)
      cp_async_cg(&shared.next_columns[i][threadIdx.x], first + i % 2 * 8 * kKeyDim + i / 2 * 16);
    local.load(partial_state(params, partial) + own);
  };
  fetch_summary(link.first + 1);
  state.load(partial_state(params, link.first) + own);
#pragma unroll 1
  for (int partial = link.first + 1, left = link.summaries - 1; left >= 0; partial += 2, --left) {
    auto& rows = shared.rows[left % 2];
    state.store(&rows[lane_row()][column], kKeyDim + 16);
    SplitSum sums[2] = {{local.block[0]}, {local.block[1]}};
    Quad columns[kKeyDim / 8];
    cp_async_wait_all();
#pragma unroll
    for (int i = 0; i < kKeyDim / 8; ++i) columns[i] = shared.next_columns[i][threadIdx.x];
    __syncthreads();
    if (left > 0) fetch_summary(partial + 2);
#pragma unroll
    for (int k = 0; k < kKeyDim / 16; ++k) {
      const Quad top = reinterpret_cast<Quad&>(rows[lane_row()][16 * k + depth]);
      const Quad bottom = reinterpret_cast<Quad&>(rows[lane_row() + 8][16 * k + depth]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto pair = [&](const Quad& x) { return float2{x.at[i / 2 * 2], x.at[i / 2 * 2 + 1]}; };
        sums[i % 2].add({pair(top), pair(bottom)}, pair(columns[2 * k + i % 2]));
      }
    }
    state = {sums[0].high + sums[0].low, sums[1].high + sums[1].low};
    state.store(partial_state(params, partial) + own, kKeyDim);
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(32 * kChainWarps, 2) prefill_chain(const __grid_constant__ Params params) {
  ChainShared& shared = shared_memory<ChainShared>();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  Queue& queue = *params.queue;
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    queue.first_job = first_job_of(params, kSecondPass), queue.jobs = queue.second_jobs;
    queue.sequences = queue.paddings = queue.claimed = 0;
  }

  for (int index = blockIdx.x / kChainSlices; index < queue.links; index += gridDim.x / kChainSlices)
    if (const Link link = params.links[index]; link.summaries > 0) compose(params, link, shared);

  static_assert(kChainWarps == kChainSlices, "a warp copies 16 value rows");
  for (int index = gridDim.x - 1 - blockIdx.x; index < queue.copies; index += gridDim.x) {
    const Job copy = params.jobs[first_job_of(params, kCopies) + index];
    State state;
    load_state(state, params, copy, threadIdx.x / 32 * 16);
    store_state(state, params, copy, threadIdx.x / 32 * 16);
  }
}
