// The scan role: carries the state through a job's chunks and writes the output.
//
// Everything is transposed, with value rows first, so that each product's accumulator is the next one's left operand
// and the state never leaves registers. Value rows are independent, so the two warpgroups never wait for each other.
#pragma once

#include "gates.cuh"
#include "stage.cuh"
#include "state.cuh"

// Value rows by tokens: the chunk's first and last eight.
struct Halves { Stacked early, late; };

DEVICE Halves scale_tokens(const Halves& x, const Pairs& weights) {
  return {scale_columns(x.early, weights.first), scale_columns(x.late, weights.second)};
}

// sum + x matrix^T
DEVICE Halves mix_tokens(const Halves& x, const Triangle& matrix, const Halves& sum) {
  return {mma_tf32(x.early, matrix.top, sum.early), mma_tf32(x.late, matrix.bottom, mma_tf32(x.early, matrix.corner, sum.late))};
}

DEVICE Halves load_values(Tiles& tiles, int first_value) {
  Floats v = ValueTile::load<true>(tiles, first_value);
  if constexpr (kChannelGates) {
    const Floats w = WriteTile::load<true>(tiles, first_value);
#pragma unroll
    for (int b = 0; b < 4; ++b) v.block[b] = v.block[b] * float2{write_gate(w.block[b].x), write_gate(w.block[b].y)};
  }
  return {{v.block[0], v.block[2]}, {v.block[1], v.block[3]}};
}

DEVICE void decay_state(State& state, Record& record) {
#pragma unroll
  for (int b = 0; b < kDim / 16; ++b) {
    const float scalar = record.decay[0][0];
    const Pairs decay = kChannelDecay ? record.decay[kChannelDecay ? b : 0].load() : Pairs{{scalar, scalar}, {scalar, scalar}};
    state[2 * b] = scale_columns(state[2 * b], decay.first);
    state[2 * b + 1] = scale_columns(state[2 * b + 1], decay.second);
  }
}

// `out` is the warp's first value of the chunk's first token.
DEVICE void store_output(const Halves& x, Output* out, i64 token_stride, int tokens, OutputBuffer& buffer) {
  if constexpr (kSame<Output, f32>) {
    const auto store = [&](int token, float top, float bottom) {
      Output* at = out + token * token_stride + lane_row();
      if (token < tokens) at[0] = from_float<Output>(top), at[8] = from_float<Output>(bottom);
    };
    store(lane_column(), x.early.top.x, x.early.bottom.x);
    store(lane_column() + 1, x.early.top.y, x.early.bottom.y);
    store(lane_column() + 8, x.late.top.x, x.late.bottom.x);
    store(lane_column() + 9, x.late.top.y, x.late.bottom.y);
  } else {
    store_blocks<true>(&buffer.rows[lane() / 8 % 2][lane() / 16 * 8 + lane() % 8], pack<Output>(x.early, x.late));
    __syncwarp();
    const int token = lane() / 2, side = lane() % 2;
    if (token < tokens) *reinterpret_cast<uint4*>(out + token * token_stride + 8 * side) = buffer.rows[side][token];
  }
}

// What rounding to bf16 dropped.
DEVICE Packed remainder(const Halves& x, const Packed& rounded) {
  const auto rest = [&](float2 exact, int b) { return pack<bf16>(exact - unpack<bf16>(rounded.block[b])); };
  return {rest(x.early.top, 0), rest(x.early.bottom, 1), rest(x.late.top, 2), rest(x.late.bottom, 3)};
}

// A partial chunk adds its update in two bf16 parts. It may be a single decode step, and must not drift from one.
template <bool kPartial>
DEVICE void scan_chunk(State& state, const Params& params, const Job& job, Tiles& tiles, Record& record, Output* out, int first_value, OutputBuffer& buffer, Barrier* next, int next_parity) {
  constexpr int kHalfBytes = sizeof(Tiles) / 2;
  await_products(state);  // none are pending, but without this the assembler stalls the decay below
  Packed held[kDim / 16];
#pragma unroll
  for (int b = 0; b < kDim / 16; ++b) pin(held[b] = pack<bf16>(state[2 * b], state[2 * b + 1]));
  Stacked read[4];  // by erasers, then by queries
  const u64 erasers_and_queries = describe_operand(KeyTile::at(tiles, 0, 0), kHalfBytes);
  begin_products();
  multiply_by_rows<false>(read, held[0], erasers_and_queries);
#pragma unroll
  for (int b = 1; b < (EXP & 128 ? 4 : kDim / 16); ++b)
    multiply_by_rows<true>(read, held[b], advance_operand(erasers_and_queries, b / 4 * kHalfBytes + b % 4 * 32));
  commit_products();

  if (!(EXP & 32)) decay_state(state, record);
  pin(state);
#if EXP & 1
  wait(*next, next_parity);
#endif
  Halves residual = load_values(tiles, first_value);
  const Pairs top = record.solve_and_mix[0][lane()], corner = record.solve_and_mix[1][lane()], bottom = record.solve_and_mix[2][lane()];
  const Pairs erase_weights = record.erase.load(), update_weights = record.update.load();
  await_products(read);

  const Halves erased = scale_tokens({read[0], read[1]}, erase_weights);
  residual = {{residual.early.top - erased.early.top, residual.early.bottom - erased.early.bottom},
              {residual.late.top - erased.late.top, residual.late.bottom - erased.late.bottom}};
  const Halves solved = EXP & 16 ? residual : mix_tokens(residual, {top.first, corner.first, bottom.first}, residual);
  const Halves update = scale_tokens(solved, update_weights);
  Packed high = pack<bf16>(update.early, update.late), low = remainder(update, high);
  const u64 keys = describe_operand(UpdateTile::at(tiles, 0, 0), kHalfBytes);
  pin(high);
  if constexpr (kPartial) pin(low);
  begin_products();
  multiply_by_columns(state, high, keys);
  if constexpr (kPartial) multiply_by_columns(state, low, keys);
  if (EXP & 512) multiply_by_columns(state, high, keys);
  commit_products();

  if (job.has_output() && !(EXP & 256)) {
    const Halves carried = scale_tokens({read[2], read[3]}, record.query.load());
    const Halves output = mix_tokens(solved, {top.second, corner.second, bottom.second}, carried);
    if (!(EXP & 2) || params.l2norm == 77) store_output(output, out, params.out_strides.outer, kPartial ? job.remaining : kChunk, buffer);
  }
  await_products(state);
}

DEVICE void scan_jobs(const Params& params, Shared& shared, int warp) {
  const int first_value = 16 * warp;
  Cursor<kStages> stage;
  const auto acquire = [&] { wait(shared.prepared[stage.index], stage.parity); };
  const auto release = [&] { arrive_as_warp(shared.released[stage.index]), stage.advance(); };

  for (int stopped_preparers = 0; stopped_preparers < kPrepareWarps;) {
    acquire();
    Job job = shared.records[stage.index].job;
    if (job.kind == kEmpty) {
      release(), ++stopped_preparers;
      continue;
    }
    State state;
    load_state(state, params, job, first_value);
    if (job.remaining == 0) release();
    Output* out = params.out + params.out_strides(job.token, job.head) + first_value;
    for (; job.remaining >= kChunk; job.remaining -= kChunk, out += kChunk * params.out_strides.outer) {
      acquire();
      if (!(EXP & 4) && !((EXP & 64) && warp >= 4)) scan_chunk<false>(state, params, job, shared.tiles[stage.index], shared.records[stage.index], out, first_value, shared.outputs[warp], &shared.prepared[stage.index], stage.parity);
      release();
    }
    if (job.remaining > 0) {
      acquire();
      scan_chunk<true>(state, params, job, shared.tiles[stage.index], shared.records[stage.index], out, first_value, shared.outputs[warp], &shared.prepared[stage.index], stage.parity);
      release();
    }
    store_state(state, params, job, first_value);
  }
}
