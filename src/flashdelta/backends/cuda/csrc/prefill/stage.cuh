// Shared memory: two rings of stages. A chunk's keys go from the loader through a preparer to the scan. Its values go
// straight to the scan, and come back as its output.
#pragma once

#include "fragment.cuh"
#include "gates.cuh"
#include "params.cuh"
#include "taps.cuh"

static_assert(kBandRows == 128, "each warp of one or two whole warpgroups scans 16 rows of the state");
constexpr int kScanWarps = (kKeyDim <= 64 && kValueDim <= 64 ? 64 : kBandRows) / 16;
constexpr int kNormWarps = !kNorm ? 0 : kChunk / 8;
constexpr int kPrepareWarps = THREADS / 32 - kScanWarps - kNormWarps - 1;

// This lane's row of a fragment of 16 tokens by 16 channels, for ldmatrix and stmatrix on any 16-bit tile of `Tiles`.
template <class Tiles> struct LaneRow {
  int channel, offset;

  // Of the first channels, from `shift` tokens before the first.
  static DEVICE LaneRow first(int shift = 0) {
    const int token = lane() % 16 - shift;
    return {0, token * 128 + ((token & 7) << 4 ^ lane() / 16 * 16)};
  }
  DEVICE LaneRow from(u32 first_channel) const {
    return {int(first_channel), (offset ^ int(first_channel % 64 * 2)) + int(first_channel / 64 * (sizeof(Tiles) / 2))};
  }
  template <bool kHasRegisters> DEVICE LaneRow pin() const { return {channel, pinned<kHasRegisters>(offset)}; }
};

// A chunk of one tensor, after kHaloRows earlier tokens. One TMA copy brings a box: 128 bytes of each token, with
// 16-byte columns swizzled by the row. Each half of the channels takes one box, or two for fp32, from kFirstByte on.
// There is always room for two halves of 64 channels, and the second is loaded only if the head reaches it.
template <class T, int kDim, int kFirstByte, bool kPresent = true, int kHaloRows = 0> struct Tile {
  static_assert(kHaloRows % 8 == 0, "the swizzle repeats every eight rows");
  using Element = T;
  static constexpr int kChannels = kDim > 64 ? 128 : 64, kHalo = kHaloRows;
  static constexpr int kBoxChannels = 128 / sizeof(T), kBoxBytes = (kHalo + kChunk) * 128;
  static constexpr int kEnd = kFirstByte + (kPresent ? sizeof(T) / 2 * kBoxBytes : 0);
  static constexpr int kBytes = kChannels / 64 * (kEnd - kFirstByte);

  template <class Tiles> static DEVICE char* at(Tiles& tiles, u32 token, u32 channel) {
    char* box = tiles.halves[channel / 64] + kFirstByte + channel % 64 / kBoxChannels * kBoxBytes;
    return box + (((token + kHalo) * 128 + (token % 8 << 4)) ^ channel % kBoxChannels * u32(sizeof(T)));
  }

  // `token` is a multiple of 8.
  template <class Tiles> static DEVICE char* row(Tiles& tiles, const LaneRow<Tiles>& own, int token = 0) {
    return reinterpret_cast<char*>(&tiles) + kFirstByte + (kHalo + token) * 128 + own.offset;
  }

  // Loads that 16x16 fragment as floats. Transposed blocks keep their places: block 1 is still tokens 8 to 15 of
  // channels 0 to 7.
  template <bool kTransposed, class Tiles>
  static DEVICE FloatFragA load(Tiles& tiles, const LaneRow<Tiles>& own, int token = 0) {
    FloatFragA x;
    if constexpr (kSame<T, f32>) {
#pragma unroll
      for (int b = 0; b < 4; ++b)
        x.block[b] = tabulate([&](int i, int j) {
          const int t = b % 2 * 8 + (kTransposed ? j : i), offset = b / 2 * 8 + (kTransposed ? i : j);
          return *reinterpret_cast<float*>(at(tiles, token + t, own.channel ^ offset));
        });
    } else {
      x = widen<T>(ldmatrix<kTransposed>(row(tiles, own, token)));
    }
    return x;
  }
};

// Keys and queries are neighbours so that one wgmma reads both.
using KeyTile = Tile<Input, kKeyDim, 0>;
using QueryTile = Tile<Input, kKeyDim, KeyTile::kEnd>;
using GateTile = Tile<Gate, kKeyDim, QueryTile::kEnd, kChannelDecay>;
using EraseTile = Tile<Beta, kKeyDim, GateTile::kEnd, kChannelGates>;
// With per-channel decay, a preparer leaves decayed erasers and queries where the keys and queries were, and the
// keys that update the state where the gates were. With scalar decay, the raw keys serve twice.
using UpdateTile = Tile<bf16, kKeyDim, kChannelDecay ? QueryTile::kEnd : 0>;
struct KeyTiles { char halves[2][EraseTile::kEnd]; };

using ValueTile = Tile<Input, kValueDim, 0, true, kConv ? 8 : 0>;
using WriteTile = Tile<Write, kValueDim, ValueTile::kEnd, kChannelGates>;
using NormGateTile = Tile<NormGate, kValueDim, WriteTile::kEnd, kNorm>;
struct ValueTiles { char halves[2][NormGateTile::kEnd]; };

// The scan hands a chunk's output to the norm, or to TMA if it is whole and 16 bits wide. It stores any other itself.
DEVICE bool is_handed_over(bool is_whole) { return kNorm || (sizeof(Output) == 2 && is_whole); }

// Before a norm the output could overflow fp16.
template <bool kIsHalf> struct Handover { using Type = bf16; };
template <> struct Handover<true> { using Type = f16; };
using Handed = Handover<!kNorm && kSame<Output, f16>>::Type;

// What the scan keeps of its job's convolution. Each warp has its own rows.
struct Convolution {
  Taps taps[kConv ? kBandRows : 1];
  Input window[kLongestWindow][kConv ? kBandRows : 1];
};

// Some tokens of a job.
struct alignas(16) Chunk {
  // A careful chunk leaves the scan's fast path: it may be short, follow the history, or end in a state that is stored.
  enum Flag { kFirst = 1, kLast = 2, kCareful = 4, kHasValues = 8, kHasOutput = 16 };
  int token, count, flags;
  int snapshot;  // the slot for the state after it, or -1

  DEVICE bool has(Flag flag) const { return flags & flag; }
};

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
  Chunk chunk;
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
constexpr int kRingBytes = kSharedBytes - kPrepareWarps * sizeof(PreparerScratch) - sizeof(Convolution) - 1024;
constexpr int kKeyStageBytes = sizeof(KeyTiles) + sizeof(ChunkInfo);
constexpr int kValueStageBytes = sizeof(ValueTiles);
constexpr __device__ int least(int a, int b) { return a < b ? a : b; }
// Values wait only for their load and the scan, which takes about as long as scanning so many chunks.
constexpr int kValueStages = least(kChunk == 32 ? 4 : 5, kRingBytes / (kKeyStageBytes + kValueStageBytes));
constexpr int kStages = (kRingBytes - kValueStages * kValueStageBytes) / kKeyStageBytes;
// A parity wait is only sound for a warp that saw the barrier's previous phase. Preparers take turns, so `loaded`
// has a multiple of their number, which gives each barrier a single waiter.
constexpr int kLoadedBarriers = (kStages + kPrepareWarps - 1) / kPrepareWarps * kPrepareWarps;

struct Shared {
  KeyTiles keys[kStages];
  ValueTiles values[kValueStages];
  ChunkInfo infos[kStages];
  Convolution conv;
  Job claimed;  // the loader has no registers for it
  PreparerScratch scratch[kPrepareWarps];
  MBarrier loaded[kLoadedBarriers], prepared[kStages], scanned[kStages], released[kStages], landed[kValueStages];
};
static_assert(kValueStages > 2 && sizeof(Shared) <= kSharedBytes, "the rings must fit the launch's shared memory");

// The last of the stops that every role but the loader sees.
DEVICE bool is_last_stop(const Job& job) { return job.kind == kNoJob && job.sequence == kPrepareWarps - 1; }

// A position in a ring of barriers, with the parity of its phase.
template <int kSize> struct PipelineState {
  int index = 0, parity = 0;
  DEVICE void advance(int steps = 1) {
    index += steps;
    if (index >= kSize) index -= kSize, parity ^= 1;
  }
};
