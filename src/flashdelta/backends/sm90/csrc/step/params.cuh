// What the step is compiled for and launched with. `step.py` defines the macros and mirrors the struct.
#pragma once

#include "../variant.cuh"

using Tap = TAP;
using ConvBias = CONV_BIAS;
using History = HISTORY;
using SavedHistory = SAVED_HISTORY;
using NormWeight = NORM_WEIGHT;
using NormGate = NORM_GATE;

constexpr bool kVerify = VERIFY;
constexpr bool kOneToken = ONE_TOKEN;
constexpr bool kJournal = JOURNAL;
constexpr bool kNorm = NORM;
constexpr bool kConv = CONV_WIDTH > 0;
constexpr int kWindow = kConv ? CONV_WIDTH - 1 : 1;  // never zero, so that it can size arrays

// A head's state is shared out by rows. Eight lanes span a row, and each thread has 16 keys of kRows rows.
constexpr int kShares = SHARES;
constexpr int kWarps = WARPS;
constexpr int kRows = kDim / kShares / kWarps / 4;
constexpr int kResidentBlocks = RESIDENT / kWarps;
constexpr bool kClustered = kConv || (kShares > 1 && (kJournal || kNorm));

// The layout of an int32 or int64 tensor of one or two axes, in bytes.
struct Indices {
  i64 row_stride, column_stride, itemsize;

  // Values that do not fit an int become the nearest that does, which is out of every range.
  DEVICE int operator()(const char* base, int row, int column = 0) const {
    const char* at = base + row * row_stride + column * column_stride;
    if (itemsize == 4) return *reinterpret_cast<const int*>(at);
    return int(max(min(*reinterpret_cast<const i64*>(at), i64(0x7fffffff)), i64(-1)));
  }
};

struct HistoryStrides { i64 slot, channel, entry, column; };

struct Params {
  const Input *q, *k, *v;
  const Gate* g;
  const Beta* beta;
  const Write* w;
  Output* out;
  const Source* source;
  Target* target;
  const Rate* A_log;
  const Bias* dt_bias;
  const char *cu_seqlens, *slots, *write_slots, *accepted, *snapshot_slots;
  const bool* has_state;
  const Tap* conv_weight;
  const ConvBias* conv_bias;
  History* history;
  const NormWeight* norm_weight;
  const NormGate* norm_gate;
  Snapshot* snapshots;
  SavedHistory* snapshot_history;
  float* records;
  i64* marks;
  History* journal_inputs;

  Strides q_strides, k_strides, v_strides, g_strides, beta_strides, w_strides, out_strides, gate_strides;
  Strides source_strides, target_strides, snapshot_strides;
  i64 snapshot_column_stride, has_state_stride;
  HistoryStrides history_strides, saved_history_strides;
  Indices offsets_layout, slots_layout, write_slots_layout, accepted_layout, snapshot_slots_layout;

  int rows, tokens, row_length, longest_row, key_heads, heads, first_live_slot, slot_count, table_width;
  int snapshot_columns, first_snapshot_slot, snapshot_slot_count, capacity;
  int pooled, rolling, newest_first, staged, norm_silu;
  float norm_eps;
  Scalars scalars;

  DEVICE int channels() const { return (2 * key_heads + heads) * kDim; }
};

// Where a thread is in the grid. Rows take two axes, because one holds only 65,535.
struct Place {
  int row, key_head, head, share, warp;

  DEVICE explicit Place(const Params& params)
      : row(blockIdx.y + blockIdx.z * gridDim.y),
        key_head(blockIdx.x / kShares / u32(params.heads / params.key_heads)),
        head(blockIdx.x / kShares),
        share(blockIdx.x % kShares),
        warp(from_lane(threadIdx.x / 32, 0)) {}

  DEVICE int first_value() const { return ((share * kWarps + warp) * 4 + lane() / 8) * kRows; }
};
