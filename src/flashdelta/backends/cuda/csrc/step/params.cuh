// What the step is compiled for and launched with. `step.py` defines the macros.
#pragma once

#include "../claims.cuh"
#include "../faults.cuh"
#include "../indices.cuh"
#include "../vector.cuh"

constexpr bool kVerify = VERIFY;  // or a commit, which ends where a verify starts on its tokens
constexpr bool kCommit = COMMIT;
constexpr bool kOneToken = ONE_TOKEN;
constexpr int kMostTileTokens = TILE_TOKENS;
constexpr bool kShortRows = SHORT_ROWS;  // a verify has no room for more drafts than that
constexpr bool kClaims = CLAIMS;
constexpr bool kStochastic = STOCHASTIC;
constexpr bool kSavesByChannel = SAVES_BY_CHANNEL;    // in a draft's window, each channel's entries are neighbours
constexpr bool kIsBlackwell = __CUDA_ARCH__ >= 1000;  // whose assembler needs a few more registers
constexpr bool kEarlyLaunch = EARLY_LAUNCH;
constexpr bool kBulkPrefetch = BULK_PREFETCH;
// CTAs that share something are either a cluster, or meet in device memory.
constexpr bool kClustered = CLUSTERED;
constexpr bool kMeets = MEETS;

using Parent = PARENTS_TYPE;
constexpr bool kTree = kHas<Parent> && !kOneToken;
constexpr bool kSharesFork = SHARES_FORK;  // the busiest of its forks is in shared memory
constexpr int kMostDrafts = 64;

using Recorded = RECORD_KEYS_TYPE;
using RecordRow = RECORD_ROWS_TYPE;
using RecordStart = RECORD_STARTS_TYPE;
using RecordCount = RECORD_COUNTS_TYPE;
constexpr bool kRecords = RECORDS;  // tokens go to rings of records: a journal's, or else the caller's
constexpr bool kJournal = JOURNAL;
constexpr bool kCumulative = CUMULATIVE;
constexpr int kTileRecords = TILE_RECORDS;
constexpr bool kManyTiles = MANY_TILES;  // a ring can have more pending than one tile holds
constexpr bool kReadsRecords = kJournal || kHas<RecordCount>;
// No state is needed between the drafts of a chain that goes to records, so they run in blocks of four.
constexpr bool kBlocked = kRecords && kVerify && !kCommit && !kOneToken && !kTree;
// Nor does one token need it, unless it is to be stored.
constexpr bool kReadsThrough = kReadsRecords && kOneToken;
static_assert(kSame<RECORD_UPDATES_TYPE, Recorded>, "keys and updates are recorded in one type");

// A state has a row for each value channel, and a head's CTAs divide its rows. Some lanes span a row, so each thread
// holds kQuads quads of kRows rows. With records, a warp's 16 rows lie as the tensor cores take them.
constexpr int kCtasPerHead = CTAS_PER_HEAD;
constexpr int kWarps = THREADS / 32;
constexpr int kLanesAcross = kRecords ? 4 : 8;
constexpr int kQuads = kKeyDim / 4 / kLanesAcross;
constexpr int kRows = kValueDim / kCtasPerHead / kWarps / (32 / kLanesAcross);
static_assert(kValueDim <= 32 * kLaneChannels, "a warp holds a token's values");
static_assert(kCtasPerHead * kWarps * 32 / kLanesAcross * kRows == kValueDim, "a head's threads hold each row once");
static_assert(kRows == 2 || (kRows == 4 && !kRecords), "a lane holds two rows of a fragment, or else up to four");
static_assert(kWarps >= 4, "q, k, v and the gates each have a warp");

// Neighbouring lanes take neighbouring memory, unless tensor cores fix their places. Those of a row are this far apart.
constexpr int kAcrossStep = kKeyMajor && !kRecords ? 32 / kLanesAcross : 1;
DEVICE int lane_across() { return lane() / kAcrossStep % kLanesAcross; }
DEVICE int lane_at(int across) {
  return (kAcrossStep == 1 ? lane() / kLanesAcross * kLanesAcross : lane() % kAcrossStep) + across * kAcrossStep;
}
// Counts the sets of kRows rows in a CTA.
DEVICE u32 row_set() {
  return kAcrossStep == 1 ? threadIdx.x / kLanesAcross : threadIdx.x / 32 * kAcrossStep + threadIdx.x % kAcrossStep;
}

// A bare decode streams states, and needs every CTA that fits to keep enough loads in flight.
constexpr bool kOnlyStreams = kOneToken && !kVerify && !kConv && !kNorm && !kRecords && !kChannelDecay;
constexpr bool kHasSpareRegisters = kRows * kQuads <= 8 && kLaneChannels == 4;
constexpr bool kFillsSm = kOnlyStreams && kAlignedStates && !kStochastic && kHasSpareRegisters;
// Loads that stay in flight share one scoreboard, so whatever waits for one waits for the state too. A warp therefore
// finishes with its tokens first, if other warps or a prefetch can keep the memory busy meanwhile.
constexpr bool kStateLast = kRecords ? kWarps == 8 : kBulkPrefetch && kConv && !kOneToken && kHasSpareRegisters;

// A thread has 128 registers with 16 warps on a multiprocessor, and all 255 with 8.
constexpr int resident_warps() {
  if (kFillsSm) return sizeof(Source) == 2 ? 28 : 24;
  if (kTree && kRows * kQuads > 8 && (kIsBlackwell || (kSnapshots && sizeof(Snapshot) == 2))) return 8;
  if (kIsBlackwell && kRows * kQuads > 8 && !kRecords && (!kOneToken || kChannelGates)) return 12;
  if (kRecords) return kWarps > 4 && kQuads <= 8 ? 16 : 8;  // they split a head only on an idle card
  if (kLaneChannels > 4 && kRows * kQuads >= (kChannelGates ? 12 : 16) && !kOnlyStreams) return 12;
  return kStateLast && kShortRows && !kTree && kSame<Source, f32> ? 20 : 16;
}
static_assert(kClustered || kMeets || kCtasPerHead == 1 || !(kConv || kNorm || kJournal), "a head's CTAs share those");
constexpr bool kSendsOutputs = kNorm && kCtasPerHead > 1 && kClustered;
constexpr bool kGathersOutputs = kNorm && kCtasPerHead > 1 && kMeets;
constexpr bool kNormsTiles = kNorm && !kGathersOutputs;  // from shared memory

enum Meeting { kHeadHasRead, kGroupHasRead, kHeadHasWritten, kMeetings };
static_assert(kMeetings == MEETINGS, "the host must make room for each");

// Parts 0 to 2 are q, k and v.
DEVICE int dim_of(int part) { return part < 2 ? kKeyDim : kValueDim; }

DEVICE void follow_previous_kernel() {
  if constexpr (kEarlyLaunch) griddepcontrol_wait(), griddepcontrol_launch_dependents();
}

// Strides are in elements, by token, slot or sequence and then by head or column. `Stride` is u32 where they all fit,
// which makes each term one instruction.
struct Strides {
  Stride outer, inner;
  DEVICE u64 operator()(u32 at_outer, u32 at_inner = 0) const { return u64(at_outer) * outer + u64(at_inner) * inner; }
};

struct SnapshotStrides : Strides { Stride column; };

struct RingStrides : Strides {
  Stride place;
  DEVICE u64 operator()(u32 ring, u32 head, u32 at_place) const {
    return Strides::operator()(ring, head) + u64(at_place) * place;
  }
};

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
  DEVICE u32 first_value() const { return (cta * kWarps * (32 / kLanesAcross) + row_set()) * kRows; }
};
