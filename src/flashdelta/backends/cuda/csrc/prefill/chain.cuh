// Between the two passes of a split: composes summaries into the state at each cut, copies states, and turns the queue
// over.
//
// A CTA takes 16 value rows of a state, and each of its warps 16 keys of the result. Each CTA has an SM to itself.
// They start as SMs fall free, so smaller ones could crowd onto the first few.
#pragma once

#include "../vector.cuh"
#include "state.cuh"

constexpr int kChainWarps = kKeyDim / 16, kChainSlices = kBandRows / 16;

struct ChainShared {
  Quad transitions[2][kKeyDim / 16][kKeyDim / 8][32];  // the next two. A lane has four neighbouring rows of a column
  // One link's rows are read while the next one's are written. The padding keeps rows in different banks.
  float rows[2][16][kKeyDim + 16];
  MBarrier landed[2];
};
static_assert(sizeof(ChainShared) <= CHAIN_SHARED_BYTES);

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

// Turns each N of one head into the state after its part. `done` counts this CTA's links.
DEVICE void compose(const Params& params, const Link link, ChainShared& shared, u32& done) {
  const int first_key = threadIdx.x / 32 * 16, column = first_key + lane_column(), depth = lane() % 4 * 4;
  const int own = (blockIdx.x % kChainSlices * 16 + lane_row()) * kKeyDim + column;
  const auto summary = [&](int index) { return link.first + 1 + 2 * index; };
  Patch state, local;
  const auto fetch_transition = [&](int index, int stage) {
    if (threadIdx.x > 0 || index >= link.summaries) return;
    constexpr int kBytes = sizeof shared.transitions[0];
    mbarrier_arrive_expect_tx(shared.landed[stage], kBytes);
    cp_async_bulk(shared.transitions[stage], partial_state(params, summary(index) + 1), kBytes, shared.landed[stage]);
  };
  fetch_transition(0, done % 2), fetch_transition(1, 1 - done % 2);
  state.load(partial_state(params, link.first) + own), local.load(partial_state(params, summary(0)) + own);
#pragma unroll 1
  for (int index = 0; index < link.summaries; ++index, ++done) {
    const int stage = done % 2;
    auto& rows = shared.rows[stage];
    state.store(&rows[lane_row()][column], kKeyDim + 16);
    SplitSum sums[2] = {{local.block[0]}, {local.block[1]}};
    if (index + 1 < link.summaries) local.load(partial_state(params, summary(index + 1)) + own);
    Quad columns[kKeyDim / 8];
    mbarrier_wait(shared.landed[stage], done / 2 % 2);
#pragma unroll
    for (int i = 0; i < kKeyDim / 8; ++i) columns[i] = shared.transitions[stage][i / 2][first_key / 8 + i % 2][lane()];
    __syncthreads();
    fetch_transition(index + 2, stage);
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
    state.store(partial_state(params, summary(index)) + own, kKeyDim);
  }
}

extern "C" __global__ void __launch_bounds__(32 * kChainWarps, 1) prefill_chain(const __grid_constant__ Params params) {
  ChainShared& shared = shared_memory<ChainShared>();
  if (threadIdx.x < 2) mbarrier_init(shared.landed[threadIdx.x], 1);
  fence_proxy_async();
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  Queue& queue = *params.queue;
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    queue.first_job = first_job_of(params, kSecondPass), queue.jobs = queue.second_jobs;
    queue.sequences = queue.paddings = queue.claimed = 0;
  }

  u32 done = 0;
  for (int index = blockIdx.x / kChainSlices; index < queue.links; index += gridDim.x / kChainSlices)
    compose(params, params.links[index], shared, done);

  for (int index = gridDim.x - 1 - blockIdx.x; index < queue.copies; index += gridDim.x) {
    const Job copy = params.jobs[first_job_of(params, kCopies) + index];
#pragma unroll 1
    for (int first = 0; first < kChainSlices; first += kChainWarps) {
      const int first_row = (first + threadIdx.x / 32) * 16;
      if (kChainSlices % kChainWarps && first_row >= kBandRows) break;
      State state;
      load_state(state, params, copy, first_row);
      store_state(state, {}, params, copy, first_row);
    }
  }
}
