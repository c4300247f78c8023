// What the step is compiled for and launched with. `step.py` defines the macros.
#pragma once

#include "../faults.cuh"

using Tap = CONV_WEIGHT_TYPE;
using ConvBias = CONV_BIAS_TYPE;
using History = HISTORY_TYPE;
using SavedHistory = SNAPSHOT_HISTORY_TYPE;
using NormWeight = NORM_WEIGHT_TYPE;
using NormGate = NORM_GATE_TYPE;

// An index tensor that a call lacks has the type `Absent`.
enum Absent {};
template <class T> constexpr bool kHas = !kSame<T, Absent>;
using Offset = CU_SEQLENS_TYPE;
using Slot = SLOTS_TYPE;
using WriteSlot = WRITE_SLOTS_TYPE;
using Accepted = ACCEPTED_TYPE;
using SnapshotSlot = SNAPSHOT_SLOTS_TYPE;

constexpr bool kVerify = VERIFY;  // or a commit, which ends where a verify starts on its tokens
constexpr bool kCommit = COMMIT;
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
constexpr int kRows = kValueDim / kCtasPerHead / kWarps / 4;
static_assert(kKeyDim == 8 * 16, "eight lanes of 16 keys span a row");
static_assert(kCtasPerHead * kWarps * 4 * kRows == kValueDim, "a head's threads hold each row once");
static_assert(kRows == 1 || kRows == 2 || kRows == 4, "a thread has registers for four rows, which reductions halve");
static_assert(kWarps >= 4, "q, k, v and the gates each have a warp");
static_assert(32 * kWarps == THREADS, "the launch must have this many warps");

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

struct SnapshotStrides : Strides { Stride column; };

struct HistoryStrides {
  Stride slot, channel, entry, column;
  DEVICE u64 operator()(u32 at_slot, u32 at_channel, u32 at_entry) const {
    return u64(at_slot) * slot + u64(at_channel) * channel + u64(at_entry) * entry;
  }
};

struct Params {
  PARAMS_FIELDS  // from `_params` in step.py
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
