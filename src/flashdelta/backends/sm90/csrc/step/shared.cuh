// Shared memory: a tile of tokens, activated once for the whole CTA, and a tile of the journal's records.
#pragma once

#include "locate.cuh"
#include "../vector.cuh"

// A vector over a head's channels, with a cell of four for each lane. It takes one cell if the variant lacks it.
template <bool kPresent = true> struct Cells {
  Quad cells[kPresent ? 32 : 1];
  DEVICE Quad& own() { return cells[lane()]; }
  DEVICE float& operator[](int channel) { return reinterpret_cast<float*>(cells)[channel]; }
};

// A thread's 16 keys are runs of 16 bytes of a stored state. Vectors over keys are ordered to match, so that a row's
// eight lanes read neighbouring cells.
constexpr int kRunQuads = 4 / sizeof(Target);
DEVICE int key_cell() { return kRunQuads == 1 ? lane() : lane() / 16 * 16 + lane() % 2 * 8 + lane() % 16 / 2; }

template <bool kPresent = true> struct KeyCells {
  Quad cells[kPresent ? 32 : 1];
  DEVICE Quad& own() { return cells[key_cell()]; }
  DEVICE Quad held(int quad) const { return cells[8 * quad + lane() % 8]; }
};

struct Token {
  KeyCells<> vectors[3];          // q, k and v. The last is in plain order.
  KeyCells<kChannelDecay> decay;  // a scalar decay takes the first cell
  KeyCells<kChannelGates> erase;
  Cells<kChannelGates> write;
  Cells<kChannelDecay && kJournal> log2_decay;
  Cells<kNorm> output, gate;
  PackedQuad<Input> inputs[kConv ? 3 : 1][kConv ? 32 : 1];  // q, k and v before the convolution
  float strength;
  SnapshotIndex snapshot;

  DEVICE KeyCells<>& query() { return vectors[0]; }
  DEVICE KeyCells<>& key() { return vectors[1]; }
  DEVICE float value(int channel) const { return reinterpret_cast<const float*>(&vectors[2])[channel]; }
};

struct Record {
  KeyCells<> key;
  Cells<> update;
  KeyCells<kChannelDecay> decay;
};

// The latest token or record that a state includes.
struct Latest {
  KeyCells<>& key;
  KeyCells<kChannelDecay>& decay;
};

// The tiles are kept small, because shared memory takes its room from the L1, which loads in flight need.
constexpr int kTileRecords = !kJournal ? 1 : kChannelDecay ? 7 : 9;
constexpr int kTokenBytes = 42 * 1024 - kTileRecords * sizeof(Record) - 3 * kWindow * sizeof(Cells<kConv>);
constexpr int kTileTokens = kOneToken ? 1 : kTokenBytes / sizeof(Token) < 9 ? kTokenBytes / sizeof(Token) : 9;
static_assert(kOneToken || kTileTokens >= kWindow, "a full tile must hold the next one's window");
static_assert(kTileTokens <= 32, "each token's scalars have a lane");

struct Shared {
  Token tokens[kTileTokens];
  Record records[kTileRecords];
  Cells<kConv> earlier[3][kWindow];  // the inputs before the tile, oldest first
  Cells<kNorm> norm_weight[kWarps];
  MBarrier outputs_landed;
  u32 resumed_sums[kValueDim / kCtasPerHead / 8];  // for rounding, by 8 value rows
};

// The tokens that are in shared memory. `token` counts from the start of the call, and `first` from the sequence's.
struct TokenTile { int token, first, count; };
