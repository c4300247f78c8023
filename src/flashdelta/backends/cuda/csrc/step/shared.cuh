// Shared memory: a tile of tokens, activated once for the whole CTA, and a tile of records.
#pragma once

#include "decay.cuh"
#include "locate.cuh"
#include "tree.cuh"

constexpr int kLaneQuads = kLaneChannels / 4, kCells = 32 * kLaneQuads;

// A vector over a head's channels, in cells of four. It takes one cell if the variant lacks it.
template <bool kPresent = true> struct Cells {
  Quad cells[kPresent ? kCells : 1];
  DEVICE Channels& at(int place) { return reinterpret_cast<Channels*>(cells)[place]; }
  DEVICE Channels& own() { return at(lane()); }
  DEVICE float& operator[](int index) { return reinterpret_cast<float*>(cells)[index]; }
};

// A thread's keys are runs of 16 bytes of a stored state, where they can be. If a lane brings one cell, vectors over
// keys are ordered to match, so that the lanes across a row read neighbouring cells.
constexpr int kRunQuads = sizeof(Target) == 2 && kQuads % 2 == 0 && !kKeyMajor ? 2 : 1;
constexpr bool kOrdersKeys = kRunQuads == 2 && kLaneQuads == 1;
DEVICE int key_place() {
  constexpr int kSpan = 2 * kLanesAcross;
  return kOrdersKeys ? lane() / kSpan * kSpan + lane() % 2 * kLanesAcross + lane() % kSpan / 2 : lane();
}
DEVICE int held_cell(int quad, int across = lane_across()) {
  constexpr int kRun = kOrdersKeys ? 1 : kRunQuads;
  return (kLanesAcross * (quad / kRun) + across) * kRun + quad % kRun;
}

template <bool kPresent = true> struct KeyCells : Cells<kPresent> {
  DEVICE Channels& own() { return this->at(key_place()); }
  DEVICE Quad held(int quad) const { return this->cells[held_cell(quad)]; }
};

// Calls visit(index) on each entry of a vector over keys, with a thread for each where there are so many.
template <class F> DEVICE void for_each_key(F visit) {
#pragma unroll
  for (int first = 0; first < kKeyDim; first += 32 * kWarps)
    if (first + threadIdx.x < kKeyDim) visit(first + threadIdx.x);
}

// Blocks read a token's query and its key at once, so those take different banks.
struct PaddedCells : KeyCells<> { Quad padding[4]; };

struct Token {
  Either<kBlocked, PaddedCells, KeyCells<>> vectors[3];  // q, k and v. The last is in plain order.
  KeyCells<kChannelDecay> decay;                         // a scalar decay takes the first cell
  KeyCells<kChannelGates> erase;
  Cells<kChannelGates> write;
  Cells<kChannelDecay && kRecords> log2_decay;
  Cells<kNormsTiles> output, gate;
  // q, k and v before the convolution. In a tree, those of its nearest ancestors follow.
  PackedChannels<Input> inputs[!kConv ? 1 : kTree ? 3 * (kWindow + 1) : 3][kConv ? 32 : 1];
  float strength;
  SnapshotIndex snapshot;

  DEVICE KeyCells<>& query() { return vectors[0]; }
  DEVICE KeyCells<>& key() { return vectors[1]; }
  DEVICE float& value(int channel) { return vectors[2][channel]; }
  DEVICE Quad& values(int cell) { return vectors[2].cells[cell]; }

  DEVICE float update(int channel, float erased) {
    return kChannelGates ? write[channel] * value(channel) - erased : strength * (value(channel) - erased);
  }
  // Those of its decay, for this lane's channels.
  DEVICE Channels factors() {
    return Channels::of([&](int i) { return decode_decay(kChannelDecay ? decay.own().at[i] : decay[0]); });
  }
};

struct PaddedUpdate : Cells<> { Quad padding; };

// A decay by channel is a log2, and what the later records leave of this one is multiplied into the key. A scalar one's
// cell has it encoded, then what they leave, and then its own and the previous record's as they were recorded.
struct Record {
  KeyCells<> key;
  Either<kChannelDecay, PaddedUpdate, Cells<>> update;
  KeyCells<kChannelDecay> decay;

  DEVICE float decayed_update(int channel) { return update[channel] * (kChannelDecay ? 1.f : decay[1]); }
};
static_assert(sizeof(Record) % 128 == 16, "four neighbouring records take different banks");
static_assert(kTileRecords % 8 == 0 && kTileRecords <= 16, "records fold by eight, and half a warp sums their decays");

// The latest token or record that a state includes.
struct Latest {
  KeyCells<>& key;
  KeyCells<kChannelDecay>& decay;
};

// Some records of a ring that a state lacks.
struct Path {
  u32 ring, key_head, start;
  u64 records;  // a bit for each place from the start on
};

// What a sequence does with its ring. One thread decides it for the CTA. Folding takes every register, so the others
// also pick up from here what they knew before.
struct Plan {
  Sequence seq;
  int sequence;
  u32 head;
  u32 present;   // a bit for each record of the first tile
  Path rest;     // after that tile
  i64 marks[4];  // a journal's new ones
};

// What a token that reads through a tile of records needs, beside the records.
struct Probes {
  KeyCells<kReadsThrough && kChannelDecay> vectors[2];  // its query and its eraser, times all decay since the state
  float2 products[kReadsThrough ? kTileRecords : 1];    // each record's key by its query and by its eraser
  float overlap;                                        // its own key by its query
};

// What the blocks of a tile need to know about one of its tokens.
struct Relations {
  KeyCells<kChannelDecay> kept;  // the decay from the start of the tile to its end
  // Its decayed key by each later token's query, and by its eraser.
  float products[kMostTileTokens][2];
};

struct BesideTokens {
  Cells<kConv> earlier[3][kWindow];  // the inputs before the tile, or before a tree, oldest first
  Cells<kNormsTiles> norm_weight[kWarps];
  union {
    MBarrier outputs_landed;
    float* unnormed;  // where the head's output of the call's first token would be
  };
  u32 resumed_sums[kValueDim / kCtasPerHead / 8];  // for rounding, by 8 value rows
  Tree tree;
  Quad fork[kSharesFork ? kRows * kQuads : 1][kSharesFork ? 32 * kWarps : 1];  // a tree's busiest
  int upcoming_slot;
  bool is_last[kMeetings];
  Plan plan;
  Probes probes;
  Record records[kReadsRecords ? kTileRecords : 1];
  KeyCells<kChannelDecay> records_decay;  // of them all, encoded
};

// A tile has as many tokens as fit what the host allows.
constexpr int kFittingTokens =
    (SHARED_BYTES - sizeof(BesideTokens) - sizeof(Relations)) / (sizeof(Token) + kBlocked * sizeof(Relations));
constexpr int kTileTokens = kOneToken || kCommit               ? 1
                            : kFittingTokens < kMostTileTokens ? kFittingTokens
                                                               : kMostTileTokens;
static_assert(kOneToken || kCommit || kTileTokens >= (kTree ? 1 : kWindow),
              "a full tile must hold the next one's window");
constexpr bool kOneTile = kOneToken || (kShortRows && kTileTokens == kMostTileTokens);
// Only the history waits for a head's readers, so where they meet for the norm anyway, that one trip serves both.
constexpr bool kMeetsOnce = kGathersOutputs && kOneTile && !kRecords;
static_assert(kTileTokens <= 32, "each token's scalars have a lane");

struct Shared : BesideTokens {
  Token tokens[kTileTokens];
  Relations relations[kBlocked ? kTileTokens : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must allow more");

// Records, trees and tiles of wide heads need more than a kernel may declare. Any other variant takes only what it
// uses.
DEVICE Shared& step_memory() {
  if constexpr (DECLARES_MEMORY) return static_shared_memory<Shared>();
  else return shared_memory<Shared>();
}

// The tokens that are in shared memory. `token` counts from the start of the call, and `first` from the sequence's.
struct TokenTile {
  int token, first, count;

  DEVICE const Node& node(int t) const { return step_memory().tree.nodes[first + t]; }
  // For lanes that have one. With records there is no register to keep its address in from one tile to the next.
  DEVICE int lane_token() const { return kRecords ? min(lane(), count - 1) : lane(); }
  // Where its token t is in the sequence, and in the call.
  DEVICE int step(int t) const { return kTree ? node(t).steps[0] : first + t; }
  DEVICE int at(int t) const { return kTree ? token - first + step(t) : token + t; }
};
