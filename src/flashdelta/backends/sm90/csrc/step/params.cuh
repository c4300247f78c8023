// What the step is compiled for and launched with. `step.py` defines the macros and mirrors the struct.
#pragma once

#include "../faults.cuh"

using Tap = TAP;
using ConvBias = CONV_BIAS;
using History = HISTORY;
using SavedHistory = SAVED_HISTORY;
using NormWeight = NORM_WEIGHT;
using NormGate = NORM_GATE;
using Stride = STRIDE;

// An index tensor that a call lacks has the type `Absent`.
enum Absent {};
template <class T> constexpr bool kHas = !kSame<T, Absent>;
using Offset = OFFSET;
using Slot = SLOT;
using WriteSlot = WRITE_SLOT;
using Accepted = ACCEPTED;
using SnapshotSlot = SNAPSHOT_SLOT;

constexpr bool kVerify = VERIFY;
constexpr bool kOneToken = ONE_TOKEN;
constexpr bool kTable = TABLE;
constexpr bool kRolling = ROLLING;
constexpr bool kJournal = JOURNAL;
constexpr bool kNorm = NORM;
constexpr bool kStochastic = STOCHASTIC;
constexpr bool kConv = CONV_WIDTH > 0;
constexpr int kWindow = kConv ? CONV_WIDTH - 1 : 1;  // never zero, so that it can size arrays

// A state has a row for each value channel, and a head's CTAs divide its rows. Eight lanes span a row, so each thread
// holds 16 keys of kRows rows.
constexpr int kCtasPerHead = CTAS_PER_HEAD;
constexpr int kWarps = kCtasPerHead == 1 ? 8 : 4;
constexpr int kRows = kDim / kCtasPerHead / kWarps / 4;
constexpr int kResidentCtas = 16 / kWarps;
constexpr int kUnroll = kRows < 4 && !kConv ? 4 : 1;  // of loops over tokens, where registers allow
constexpr bool kClustered = kConv || (kCtasPerHead > 1 && (kJournal || kNorm));
constexpr bool kSendsOutputs = kNorm && kCtasPerHead > 1;

// Strides are in elements, by token, slot or sequence and then by head or column. `Stride` is u32 where they all fit,
// which makes each term one instruction.
struct Strides {
  Stride outer, inner;
  DEVICE u64 operator()(u32 at_outer, u32 at_inner = 0) const { return u64(at_outer) * outer + u64(at_inner) * inner; }
};

struct HistoryStrides {
  Stride slot, channel, entry, column;
  DEVICE u64 operator()(u32 at_slot, u32 at_channel, u32 at_entry) const {
    return u64(at_slot) * slot + u64(at_channel) * channel + u64(at_entry) * entry;
  }
};

struct Params {
  const Input* vectors[3];  // q, k and v
  const Gate* g;
  const Beta* beta;
  const Write* w;
  Output* out;
  const Source* source;
  Target* target;
  const Rate* A_log;
  const Bias* dt_bias;
  const Offset* cu_seqlens;
  const Slot* slots;
  const WriteSlot* write_slots;
  const Accepted* accepted;
  const SnapshotSlot* snapshot_slots;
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
  const u64* rounding_seed;
  u64* mailbox;

  Strides vector_strides[3], g_strides, beta_strides, w_strides, out_strides, gate_strides;
  Strides source_strides, target_strides, offset_strides, slot_strides, write_slot_strides, accepted_strides;
  Strides snapshot_slot_strides, has_state_strides, snapshot_strides;
  Stride snapshot_column_stride;
  HistoryStrides history_strides, saved_history_strides;

  int first_sequence, early_sequences, sequences, tokens, sequence_length, longest_sequence, first_live_slot, slot_count, table_width;
  int snapshot_columns, first_snapshot_slot, snapshot_slot_count, pooled, newest_first, staged, norm_silu;
  u32 key_heads, heads, group, channels, capacity;
  float norm_eps;
  Scalars scalars;
  int tolerated, uses, first_spare_sequence;
};

// Where a thread is. The grid's axes are the CTAs of one key head, the key heads, and the sequences.
struct Place {
  int sequence;
  u32 key_head, head, cta, warp;  // `cta` counts within the head

  DEVICE explicit Place(const Params& params)
      : sequence(params.first_sequence + blockIdx.z),
        key_head(blockIdx.y),
        head(blockIdx.y * params.group + blockIdx.x / kCtasPerHead),
        cta(blockIdx.x % kCtasPerHead),
        warp(shfl(threadIdx.x / 32, 0)) {}

  DEVICE u32 first_value() const { return (cta * kWarps * 4 + threadIdx.x / 8) * kRows; }
};
