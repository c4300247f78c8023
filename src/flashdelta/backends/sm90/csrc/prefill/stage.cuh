// Shared memory: a ring of stages, each holding one chunk on its way from the loader through a preparer to the scan.
#pragma once

#include "fragment.cuh"
#include "gates.cuh"
#include "params.cuh"

constexpr int kScanWarps = 8;
constexpr int kPrepareWarps = 7;
static_assert(16 * kScanWarps == kValueDim, "each scan warp holds 16 rows of the state");
static_assert(kScanWarps % 4 == 0, "wgmma needs whole warpgroups");

// What one TMA copy brings: 128 bytes of each token, with 16-byte columns swizzled by the row.
struct Box { char bytes[kChunk * 128]; };

// A chunk of one tensor. Each half of its channels takes one box, or two for fp32, starting at kFirstBox.
template <class T, int kDim, int kFirstBox, bool kPresent = true> struct Tile {
  static_assert(kDim == 2 * 64, "a tile is two halves of 64 channels");
  using Element = T;
  static constexpr int kChannels = kDim;
  static constexpr int kBoxChannels = 128 / sizeof(T);
  static constexpr int kEnd = kFirstBox + (kPresent ? sizeof(T) / 2 : 0);
  static constexpr int kBytes = 2 * (kEnd - kFirstBox) * sizeof(Box);

  template <class Tiles> static DEVICE char* at(Tiles& tiles, u32 token, u32 channel) {
    char* box = tiles.boxes[channel / 64][kFirstBox + channel % 64 / kBoxChannels].bytes;
    return box + ((token * 128 + (token % 8 << 4)) ^ channel % kBoxChannels * u32(sizeof(T)));
  }

  // This lane's row of the 16 channels from `channel` and the 16 tokens from `token`, for ldmatrix and stmatrix.
  template <class Tiles> static DEVICE char* row(Tiles& tiles, u32 channel, int token = 0) {
    return at(tiles, lane() % 16, channel ^ lane() / 16 * 8) + token * 128;
  }

  // Loads that 16x16 fragment as floats. Transposed blocks keep their places: block 1 is still tokens 8 to 15 of
  // channels 0 to 7.
  template <bool kTransposed, class Tiles> static DEVICE FloatFragA load(Tiles& tiles, int channel, int token = 0) {
    FloatFragA x;
    if constexpr (kSame<T, f32>) {
#pragma unroll
      for (int b = 0; b < 4; ++b)
        x.block[b] = tabulate([&](int i, int j) {
          const int t = b % 2 * 8 + (kTransposed ? j : i), offset = b / 2 * 8 + (kTransposed ? i : j);
          return *reinterpret_cast<float*>(at(tiles, token + t, channel ^ offset));
        });
    } else {
      const FragA packed = ldmatrix<kTransposed>(row(tiles, channel, token));
#pragma unroll
      for (int b = 0; b < 4; ++b) x.block[b] = unpack<T>(packed.block[b]);
    }
    return x;
  }
};

// Keys and queries are neighbours so that one wgmma reads both.
using KeyTile = Tile<Input, kKeyDim, 0>;
using QueryTile = Tile<Input, kKeyDim, KeyTile::kEnd>;
using ValueTile = Tile<Input, kValueDim, QueryTile::kEnd>;
using GateTile = Tile<Gate, kKeyDim, ValueTile::kEnd, kChannelDecay>;
using EraseTile = Tile<Beta, kKeyDim, GateTile::kEnd, kChannelGates>;
using WriteTile = Tile<Write, kValueDim, EraseTile::kEnd, kChannelGates>;
// With per-channel decay, a preparer leaves decayed erasers and queries where the keys and queries were, and the
// keys that update the state where the gates were. With scalar decay, the raw keys serve twice.
using UpdateTile = Tile<bf16, kKeyDim, kChannelDecay ? ValueTile::kEnd : 0>;

struct Tiles { Box boxes[2][WriteTile::kEnd]; };

// The two lower-triangular matrices that turn a chunk's residuals into its updates and outputs, as tf32 right operands.
// A column of blocks lists the update's rows in order and then the output's in reverse. That puts its zero blocks at
// both ends, where it shares them with its neighbours.
struct alignas(16) Mixer {
  static constexpr __device__ int column(int j) { return 2 * kBlocks * j - j * (j - 1) / 2; }
  static constexpr __device__ int output_row(int i) { return 2 * kBlocks - 1 - i; }
  static constexpr int kCount = 2 * kBlocks * kBlocks - (kBlocks - 1) * (kBlocks - 2) / 2;

  DEVICE void store(int row, int j, float2 block) {
    blocks[column(j) + row][0][lane()] = block.x, blocks[column(j) + row][1][lane()] = block.y;
  }

  float blocks[kCount][2][32];
};

// Two pairs, loaded as one.
struct alignas(16) Pairs { float2 first, second; };

// A weight for each column of a fragment. Every 16 are in the order that lanes read them: 2t, 2t + 1, 2t + 8, 2t + 9.
template <int kCount> struct Weights {
  Pairs by_lane[kCount / 16][4];

  DEVICE float2 of_block(int b) const {
    const Pairs pairs = by_lane[b / 2][lane() % 4];
    return b % 2 ? pairs.second : pairs.first;
  }

  DEVICE float& operator[](u32 index) {
    return reinterpret_cast<float*>(by_lane)[index / 16 * 16 + index % 8 / 2 * 4 + index / 8 % 2 * 2 + index % 2];
  }
};

// What the scan needs beside the tiles. With X and Y the state's products with erasers and queries, it computes
//   R = values - erase X,  [U, O] = mixer R,  output = query Y + O,  state = decay state + (update U) keys.
struct ChunkInfo {
  Job job;
  Mixer mixer;
  Weights<kChunk> erase, query, update;
  Weights<kChannelDecay ? kKeyDim : 16> decay;  // a scalar decay is repeated
  int reflects;                                 // the scan must run the chunk a token at a time
};

// A preparer's own shared memory, through which its lanes trade values.
struct alignas(16) PreparerScratch {
  float log2_decay[kChunk], strength[kChunk], key_norm[kChunk], query_norm[kChunk];
  DecayGate gate;
  float biases[kChannelDecay ? kKeyDim : 1];
};

constexpr int kSharedBytes = SHARED_BYTES;
constexpr int kFixedBytes = kPrepareWarps * sizeof(PreparerScratch) + 512;
constexpr int kStages = (kSharedBytes - kFixedBytes) / (sizeof(Tiles) + sizeof(ChunkInfo));
// A parity wait is only sound for a warp that saw the barrier's previous phase. Preparers take turns, so `loaded`
// has a multiple of their number, which gives each barrier a single waiter.
constexpr int kLoadedBarriers = (kStages + kPrepareWarps - 1) / kPrepareWarps * kPrepareWarps;

struct Shared {
  Tiles tiles[kStages];
  ChunkInfo infos[kStages];
  PreparerScratch scratch[kPrepareWarps];
  MBarrier loaded[kLoadedBarriers], prepared[kStages], released[kStages];
};
static_assert(kStages > 0 && sizeof(Shared) <= kSharedBytes, "the ring must fit the launch's shared memory");

// A position in a ring of barriers, with the parity of its phase.
template <int kSize> struct PipelineState {
  int index = 0, parity = 0;
  DEVICE void advance(int steps = 1) {
    index += steps;
    if (index >= kSize) index -= kSize, parity ^= 1;
  }
};
