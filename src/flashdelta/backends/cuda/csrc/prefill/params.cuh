// What the prefill's kernels are compiled for and launched with. `prefill.py` defines the macros.
#pragma once

#include "../claims.cuh"
#include "../dither.cuh"
#include "../faults.cuh"
#include "../indices.cuh"
#include "work.cuh"

using Position = SNAPSHOT_POSITIONS_TYPE;

constexpr bool kMayReflect = MAY_REFLECT;
constexpr bool kExactKeys = EXACT_KEYS;  // the convolution also leaves its keys in fp32, for chunks that reflect
constexpr bool kNormSilu = NORM_SILU;
constexpr int kChunk = CHUNK;
constexpr int kBlocks = kChunk / 8;
static_assert(kChunk == 16 || kChunk == 32, "a chunk is whole 16-token fragments, with at most a token for each lane");

// Rounding a 16-bit state takes all the scan's registers, and converting fp16 tiles all the preparers'.
constexpr bool kScanHasRegisters = !kMayStall<Target>, kPreparersHaveRegisters = kSame<Input, bf16>;

// Narrower convolutions are run as the widest, with leading taps of zero.
constexpr int kMostTaps = 4, kLongestWindow = kMostTaps - 1;
static_assert(kWindow <= kLongestWindow, "a window must fit the rows before a value tile");

struct Maps {
  MAPS_FIELDS  // a TensorMap for each of `_MAPPED` in prefill.py
};

// Strides are in elements, by token, slot or sequence and then by head or column.
struct Strides {
  Stride outer, inner;
  DEVICE i64 operator()(int at_outer, int at_inner = 0) const { return at_outer * outer + at_inner * inner; }
};

struct HistoryStrides : Strides { Stride entry; };  // by slot, channel and entry

struct Params {
  PARAMS_FIELDS  // from `_params` in prefill.py
};

DEVICE int chunks_in(int tokens) { return (tokens + kChunk - 1) / kChunk; }

DEVICE int bands_in(const Params& params) { return params.heads * kBands; }

DEVICE int first_job_of(const Params& params, JobList list) { return list * kListedJobsEach * params.workers; }

DEVICE float* partial_state(const Params& params, int index) {
  static_assert(kKeyDim <= kBandRows, "a transition, K x K, is scanned and stored as if it were a band");
  return params.partial_states + index * (kBandRows * kKeyDim);
}

DEVICE float* exact_key(const Params& params, int token, int head) {
  return params.exact_k + (i64(token) * params.key_heads + head) * kKeyDim;
}

// The inputs before a sequence, for the convolution of one head's values: an entry of its window.
DEVICE Input* value_window(const Params& params, int sequence, int head, int entry) {
  return params.value_windows + ((i64(sequence) * params.heads + head) * kLongestWindow + entry) * kValueDim;
}
