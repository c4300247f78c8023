// What the step is compiled for and launched with. `step.py` defines the macros.
#pragma once

#include "../claims.cuh"
#include "../faults.cuh"
#include "../indices.cuh"

constexpr bool kVerify = VERIFY;  // or a commit, which ends where a verify starts on its tokens
constexpr bool kCommit = COMMIT;
constexpr bool kOneToken = ONE_TOKEN;
constexpr bool kClaims = CLAIMS;
constexpr bool kJournal = JOURNAL;
constexpr bool kStochastic = STOCHASTIC;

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

// A bare decode streams states, and needs every CTA that fits to keep enough loads in flight.
constexpr bool kOnlyStreams = kOneToken && !kVerify && !kConv && !kNorm && !kJournal && !kChannelDecay;
constexpr bool kFillsSm = kOnlyStreams && kAlignedStates && !kStochastic && kCtasPerHead == 4;
constexpr int kResidentCtas = !kFillsSm ? 16 / kWarps : sizeof(Source) == 2 ? 7 : 6;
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

// Divides a number below 2^30 by one that the host knows, with one product.
struct Divisor {
  u32 multiplier, shift;
  friend DEVICE u32 operator/(u32 x, const Divisor& by) { return __umulhi(2 * x, by.multiplier) >> by.shift; }
};

struct Params {
  PARAMS_FIELDS  // from `_params` in step.py
};

// Where a thread is. CTAs are numbered by sequence, by head, and within the head. Spare ones follow the last
// sequence's.
struct Place {
  int sequence;
  u32 head, cta, warp;  // `cta` counts within the head

  DEVICE explicit Place(const Params& params)
      : sequence(blockIdx.x / kCtasPerHead / params.by_heads),
        head(blockIdx.x / kCtasPerHead - sequence * params.heads),
        cta(blockIdx.x % kCtasPerHead),
        warp(shfl(threadIdx.x / 32, 0)) {}
  DEVICE u32 key_head(const Params& params) const { return head / params.by_group; }
  DEVICE u32 first_value() const { return (cta * kWarps * 4 + threadIdx.x / 8) * kRows; }
};
