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

// A warp's value rows by a chunk's tokens.
struct Tokens { FragC block[kBlocks]; };

DEVICE Tokens load_values(Tiles& tiles, int first_value) {
  Tokens x;
#pragma unroll
  for (int b = 0; b < kBlocks; b += 2) {
    FloatFragA v = ValueTile::load<true>(tiles, first_value, 8 * b);
    if constexpr (kChannelGates) {
      const FloatFragA w = WriteTile::load<true>(tiles, first_value, 8 * b);
#pragma unroll
      for (int i = 0; i < 4; ++i) v.block[i] = v.block[i] * float2{write_gate(w.block[i].x), write_gate(w.block[i].y)};
    }
    x.block[b] = {v.block[0], v.block[2]}, x.block[b + 1] = {v.block[1], v.block[3]};
  }
  return x;
}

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

// The warp no longer needs its values, so its output replaces them in the tile.
DEVICE void box_output(const Tokens& x, Tiles& tiles, int first_value) {
#pragma unroll
  for (int b = 0; b < kBlocks; b += 2) {
    const FragC &early = x.block[b], &late = x.block[b + 1];
    const FragA packed = pack<Output>({early.top, late.top}, {early.bottom, late.bottom});
    stmatrix<true>(ValueTile::row(tiles, first_value, 8 * b), packed);
  }
  fence_proxy_async();
}

DEVICE void store_output(const Tokens& x, const Params& params, const Job& job, int first_value) {
  const auto store = [&](int token, float top, float bottom) {
    Output* at = params.out + params.out_strides(job.token + token, job.head) + first_value + lane_row();
    if (token < job.remaining) at[0] = from_float<Output>(top), at[8] = from_float<Output>(bottom);
  };
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    store(8 * b + lane_column(), x.block[b].top.x, x.block[b].bottom.x);
    store(8 * b + lane_column() + 1, x.block[b].top.y, x.block[b].bottom.y);
  }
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
template <bool kStored>
DEVICE void scan_chunk(State& state, const Params& params, const Job& job, Tiles& tiles, ChunkInfo& info,
                       int first_value) {
  constexpr int kHalfBytes = sizeof(Tiles) / 2;
  wgmma_wait_group(state);  // none are pending, but without this the assembler stalls the decay below
  Tokens residual = load_values(tiles, first_value);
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
  if (job.has_output()) {
    Tokens output;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b)
      output.block[b] = mixed[Mixer::output_row(b)] + scale_columns(read[kBlocks + b], query.block[b]);
    if (kStored ? job.has_boxed_output() : sizeof(Output) == 2) box_output(output, tiles, first_value);
    else store_output(output, params, job, first_value);
  }
  wgmma_wait_group(state);
}

DEVICE void scan_jobs(const Params& params, Shared& shared, int warp) {
  const int first_value = 16 * warp;
  PipelineState<kStages> stage;
  const auto acquire = [&] { mbarrier_wait(shared.prepared[stage.index], stage.parity); };
  const auto reflects = [&] { return kMayReflect && shared.infos[stage.index].reflects; };
  const auto release = [&] { mbarrier_arrive(shared.released[stage.index]), stage.advance(); };

  for (int stopped_preparers = 0; stopped_preparers < kPrepareWarps;) {
    acquire();
    Job job = shared.infos[stage.index].job;
    if (job.kind == kEmpty) {
      release(), ++stopped_preparers;
      continue;
    }
    State state;
    load_state(state, params, job, first_value);
    if (job.remaining == 0) release();
    for (; job.remaining > 0; release(), job.advance()) {
      // The inner loop is the fast path, for chunks after which no state is stored.
      for (; job.remaining > kChunk && !params.any_state_is_stored; release(), job.advance()) {
        acquire();
        if (reflects()) break;
        scan_chunk<false>(state, params, job, shared.tiles[stage.index], shared.infos[stage.index], first_value);
      }
      const int snapshot = snapshot_slot(params, job);
      acquire();
      if (reflects()) run_tokens(state, params, job, shared.tiles[stage.index], first_value);
      else scan_chunk<true>(state, params, job, shared.tiles[stage.index], shared.infos[stage.index], first_value);
      if (snapshot >= 0) store_snapshot(state, params, job, snapshot, first_value);
      if constexpr (kSnapshots) fence_registers(state);  // without this, the assembler spills in some variants
    }
    store_state(state, params, job, first_value);
  }
}
