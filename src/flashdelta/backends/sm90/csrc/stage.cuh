// Shared memory: a ring of stages, each holding one chunk on its way from the loader through a preparer to the scan.
#pragma once

#include "fragment.cuh"
#include "params.cuh"

constexpr int kScanWarps = 8;
constexpr int kPrepareWarps = 7;

// What one TMA copy brings: 128 bytes of each token, with 16-byte columns swizzled by the row.
struct Box { char bytes[kChunk * 128]; };

// A chunk of one tensor. Each half of its channels takes one box, or two for fp32, starting at kSlot.
template <class T, int kSlot, bool kPresent = true> struct Tile {
  using Element = T;
  static constexpr int kBoxChannels = 128 / sizeof(T);
  static constexpr int kEnd = kSlot + (kPresent ? sizeof(T) / 2 : 0);
  static constexpr int kBytes = 2 * (kEnd - kSlot) * sizeof(Box);

  template <class Tiles> static DEVICE char* at(Tiles& tiles, u32 token, u32 channel) {
    Box& box = tiles.boxes[channel / 64][kSlot + channel % 64 / kBoxChannels];
    return box.bytes + ((token * 128 + (token % 8 << 4)) ^ channel % kBoxChannels * u32(sizeof(T)));
  }

  // This lane's row of the 16 channels from `channel`, for load_blocks and store_blocks.
  template <class Tiles> static DEVICE char* row(Tiles& tiles, u32 channel) {
    return at(tiles, lane() % 16, channel ^ lane() / 16 * 8);
  }

  // 16 channels as floats. Transposed blocks keep their places: block 1 is still tokens 8 to 15 of channels 0 to 7.
  template <bool kTransposed, class Tiles> static DEVICE Floats load(Tiles& tiles, int channel) {
    Floats x;
    if constexpr (kSame<T, f32>) {
#pragma unroll
      for (int b = 0; b < 4; ++b)
        x.block[b] = tabulate([&](int i, int j) {
          const int token = b % 2 * 8 + (kTransposed ? j : i), offset = b / 2 * 8 + (kTransposed ? i : j);
          return *reinterpret_cast<float*>(at(tiles, token, channel ^ offset));
        });
    } else {
      const Packed packed = load_blocks<kTransposed>(row(tiles, channel));
#pragma unroll
      for (int b = 0; b < 4; ++b) x.block[b] = unpack<T>(packed.block[b]);
    }
    return x;
  }
};

// Keys and queries are neighbours so that one wgmma reads both.
using KeyTile = Tile<Input, 0>;
using QueryTile = Tile<Input, KeyTile::kEnd>;
using ValueTile = Tile<Input, QueryTile::kEnd>;
using GateTile = Tile<Gate, ValueTile::kEnd, kChannelDecay>;
using EraseTile = Tile<Beta, GateTile::kEnd, kChannelGates>;
using WriteTile = Tile<Write, EraseTile::kEnd, kChannelGates>;
// With per-channel decay, a preparer leaves decayed erasers and queries where the keys and queries were, and the
// keys that update the state where the gates were. With scalar decay, the raw keys serve twice.
using UpdateTile = Tile<bf16, kChannelDecay ? ValueTile::kEnd : 0>;

struct Tiles { Box boxes[2][WriteTile::kEnd]; };

// A lower-triangular 16x16 matrix.
struct Triangle { float2 top, corner, bottom; };

// Two pairs, loaded as one.
struct alignas(16) Pairs { float2 first, second; };

// The weights of a chunk's tokens, in the order that lanes read them: 2t, 2t + 1, 2t + 8, 2t + 9.
struct TokenWeights {
  Pairs by_lane[4];
  DEVICE Pairs load() const { return by_lane[lane() % 4]; }
  DEVICE float& operator[](int index) { return reinterpret_cast<float*>(by_lane)[index % 8 / 2 * 4 + index / 8 * 2 + index % 2]; }
};

// What the scan needs beside the tiles. With X and Y the state's products with erasers and queries, it computes
//   R = values - erase X,  U = R + solve R,  output = query Y + mix U,  state = decay state + (update U) keys.
struct Record {
  Job job;
  Pairs solve_and_mix[3][32];
  TokenWeights erase, query, update;
  TokenWeights decay[kChannelDecay ? kDim / 16 : 1];  // channels, in the same order
};

// Where a scan warp turns its output from columns to rows. The gap keeps its two halves in different banks.
struct alignas(16) OutputBuffer { uint4 rows[2][kChunk + 4]; };

constexpr int kSharedBytes = 227 * 1024;
constexpr int kFixedBytes = kScanWarps * sizeof(OutputBuffer) + kPrepareWarps * kDim * sizeof(float) + 512;
constexpr int kStages = (kSharedBytes - kFixedBytes) / (sizeof(Tiles) + sizeof(Record));
// A parity wait is only sound for a warp that saw the barrier's previous phase. Preparers take turns, so `loaded`
// has a multiple of their number, which gives each barrier a single waiter.
constexpr int kLoadedBarriers = (kStages + kPrepareWarps - 1) / kPrepareWarps * kPrepareWarps;

struct Shared {
  Tiles tiles[kStages];
  Record records[kStages];
  OutputBuffer outputs[kScanWarps];
  float biases[kPrepareWarps][kDim];
  Barrier loaded[kLoadedBarriers], prepared[kStages], released[kStages];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A position in a ring of barriers, with the parity of its lap.
template <int kSize> struct Cursor {
  int index = 0, parity = 0;
  DEVICE void advance(int steps = 1) {
    index += steps;
    if (index >= kSize) index -= kSize, parity ^= 1;
  }
};

DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (lane() == 0) arrive(barrier);
}
