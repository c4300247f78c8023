// The scan role: carries the state through a job's chunks and writes the output.
//
// Everything is transposed, with value rows first, so that each product's accumulator is the next one's left operand
// and the state never leaves registers. Value rows are independent, so the two warpgroups never wait for each other:
// one's products run while the other works on its results.
#pragma once

#include "gates.cuh"
#include "reflection.cuh"
#include "stage.cuh"
#include "state.cuh"
#include "values.cuh"

// This lane's columns of some weights.
template <int kCount> struct WeightRegisters {
  float2 block[kCount / 8];

  DEVICE explicit WeightRegisters(const Weights<kCount>& weights) {
#pragma unroll
    for (int b = 0; b < kCount / 8; ++b) block[b] = weights.of_block(b);
  }
};

template <int kCount> DEVICE void decay_state(State& state, const WeightRegisters<kCount>& decay) {
#pragma unroll
  for (int b = 0; b < kKeyDim / 8; ++b) state[b] = scale_columns(state[b], decay.block[kChannelDecay ? b : 0]);
}

// What rounding to bf16 dropped.
DEVICE FragA remainder(const FragC& left, const FragC& right, const FragA& high) {
  const auto rest = [&](float2 exact, int b) { return pack<bf16>(exact - unpack<bf16>(high.block[b])); };
  return {rest(left.top, 0), rest(left.bottom, 1), rest(right.top, 2), rest(right.bottom, 3)};
}

// A chunk whose state is stored adds its update in two bf16 parts. On repeated keys, the rounding errors of one part
// add up along the key until later tokens overwrite them, and a single token would drift from a decode step.
//
// A load from shared memory waits behind the warp's own products, so each is issued before the products that hide it.
template <bool kStored, class F>
DEVICE void scan_chunk(State& state, Tokens residual, bool has_values, KeyTiles& tiles, ChunkInfo& info, F use_output) {
  constexpr int kHalfBytes = sizeof(KeyTiles) / 2;
  const WeightRegisters erase(info.erase);
  FragA state_bf16[kKeyDim / 16];
#pragma unroll
  for (int b = 0; b < kKeyDim / 16; ++b) fence_registers(state_bf16[b] = pack<bf16>(state[2 * b], state[2 * b + 1]));
  FragC read[2 * kBlocks];  // by erasers, then by queries
  const MatrixDescriptor readers = swizzled_descriptor(KeyTile::at(tiles, 0, 0), kHalfBytes);
  wgmma_fence();
#pragma unroll
  for (int b = 0; b < kKeyDim / 16; ++b)
    wgmma_bf16(read, state_bf16[b], readers + (b / 4 * kHalfBytes + b % 4 * 32), b > 0);
  wgmma_commit_group();
  if (kLateSilu && has_values) residual = silu_of(residual);  // the branch keeps the assembler from moving this
  wgmma_wait_group(read);

  const WeightRegisters decay(info.decay);
  const WeightRegisters update(info.update);
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) residual.block[b] = residual.block[b] - scale_columns(read[b], erase.block[b]);
  FragC mixed[2 * kBlocks];
  const MatrixDescriptor mixer = unswizzled_descriptor(info.mixer.blocks);
  fence_registers(residual.block);
  wgmma_fence();
#pragma unroll
  for (int b = 0; b < kBlocks; ++b)
    wgmma_tf32(mixed, residual.block[b], mixer + Mixer::column(b) * sizeof(info.mixer.blocks[0]), b > 0);
  wgmma_commit_group();
  decay_state(state, decay);
  fence_registers(state);
  wgmma_wait_group(mixed);

  const WeightRegisters query(info.query);
  FragA high[kBlocks / 2], low[kBlocks / 2];
#pragma unroll
  for (int b = 0; b < kBlocks; b += 2) {
    const FragC left = scale_columns(mixed[b], update.block[b]);
    const FragC right = scale_columns(mixed[b + 1], update.block[b + 1]);
    fence_registers(high[b / 2] = pack<bf16>(left, right));
    if constexpr (kStored) fence_registers(low[b / 2] = remainder(left, right, high[b / 2]));
  }
  const MatrixDescriptor keys = swizzled_descriptor(UpdateTile::at(tiles, 0, 0), kHalfBytes);
  wgmma_fence();
#pragma unroll
  for (int b = 0; b < kBlocks / 2; ++b) {
    wgmma_bf16_transposed(state, high[b], keys + b * 16 * 128);
    if constexpr (kStored) wgmma_bf16_transposed(state, low[b], keys + b * 16 * 128);
  }
  wgmma_commit_group();
  Tokens output;
#pragma unroll
  for (int b = 0; b < kBlocks; ++b)
    output.block[b] = mixed[Mixer::output_row(b)] + scale_columns(read[kBlocks + b], query.block[b]);
  use_output(output);
  wgmma_wait_group(state);
}

class Scan {
 public:
  DEVICE Scan(const Params& params, Shared& shared, int warp)
      : params_(params), shared_(shared), first_row_(16 * warp), rows_(first_row_) {}

  DEVICE void run() {
    for (bool is_last = false; !is_last;) {
      acquire();
      is_last = is_last_stop(info().job);
      if (info().job.kind == kNoJob) release();
      else run_job();
    }
  }

 private:
  DEVICE ChunkInfo& info() const { return shared_.infos[stage_.index]; }
  DEVICE bool reflects() const { return kMayReflect && info().reflects; }
  DEVICE void acquire() { mbarrier_wait(shared_.prepared[stage_.index], stage_.parity); }
  DEVICE void release() {
    mbarrier_arrive((kNorm ? shared_.scanned : shared_.released)[stage_.index]);
    stage_.advance(), values_.advance();
  }

  DEVICE void run_job() {
    State state;
    const ConvolutionStart convolution(params_, info(), first_row_);
    load_state(state, params_, info().job, first_row_);
    convolution.store(shared_.conv);
    for (;; release(), acquire()) {
      for (; !info().chunk.has(Chunk::kCareful) && !reflects(); release(), acquire()) run_chunk<false>(state);
      run_chunk<true>(state);
      const Chunk chunk = info().chunk;
      if (kSnapshots && chunk.snapshot >= 0) store_snapshot(state, params_, info(), first_row_);
      if constexpr (kSnapshots) fence_registers(state);  // without this, the assembler spills in some variants
      if (chunk.has(Chunk::kLast)) break;
    }
    const Job job = info().job;
    const Unmoved<Target> unmoved(info());
    release();
    store_state(state, unmoved, params_, job, first_row_);
  }

  template <bool kCareful> DEVICE void run_chunk(State& state) {
    // A careful chunk has no registers to spare for a copy.
    const Chunk copy = info().chunk, &chunk = kCareful ? info().chunk : copy;
    ValueTiles& tiles = shared_.values[values_.index];
    mbarrier_wait(shared_.landed[values_.index], values_.parity);
    if (kCareful && chunk.count == 0) return;
    wgmma_wait_group(state);  // none are pending, but without this the assembler stalls the decay of the state
    Tokens x = {};
    if (chunk.has(Chunk::kHasValues)) {
      if constexpr (kCareful) restore_window(info(), shared_.conv, tiles, first_row_);
      x = load_values(tiles, shared_.conv, rows_);
      if constexpr (kCareful) x = first_tokens(x, chunk.count);
    }
    const auto use_output = [&](const Tokens& output) {
      if (chunk.has(Chunk::kHasOutput)) hand_over<kCareful>(output, params_, info(), tiles, rows_.own);
    };
    if (kCareful && reflects()) {
      if constexpr (kLateSilu) x = silu_of(x);
      run_tokens(state, x, params_, info().job, chunk);
      use_output(x);
    } else {
      scan_chunk<kCareful>(state, x, chunk.has(Chunk::kHasValues), shared_.keys[stage_.index], info(), use_output);
    }
  }

  const Params& params_;
  Shared& shared_;
  const int first_row_;
  const ValueRows rows_;
  PipelineState<kStages> stage_;
  PipelineState<kValueStages> values_;
};
