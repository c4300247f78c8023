// A scan warp's values on their way in, through the convolution, and its output on the way out.
#pragma once

#include "stage.cuh"

// A warp's value rows by a chunk's tokens.
struct Tokens { FragC block[kBlocks]; };

// A scan warp's place in the value tiles. A lane holds tokens t and t + 1, so two shifted loads bring the three before.
struct ValueRows {
  LaneRow<ValueTiles> own, near, far;

  DEVICE explicit ValueRows(int first_row) {
    const auto shifted = [&](int shift) {
      return LaneRow<ValueTiles>::first(shift).from(first_row).pin<kScanHasRegisters>();
    };
    own = shifted(0);
    if constexpr (kConv) near = shifted(1), far = shifted(3);
  }
};

template <class Tile> DEVICE Tokens load_tokens(ValueTiles& tiles, const LaneRow<ValueTiles>& row) {
  Tokens x;
#pragma unroll
  for (int b = 0; b < kBlocks; b += 2) {
    const FloatFragA loaded = Tile::template load<true>(tiles, row, 8 * b);
    x.block[b] = {loaded.block[0], loaded.block[2]}, x.block[b + 1] = {loaded.block[1], loaded.block[3]};
  }
  return x;
}

// x times factor(y), entry by entry.
template <class F> DEVICE Tokens scaled_by(Tokens x, const Tokens& y, F factor) {
  const auto factors = [&](float2 pair) { return float2{factor(pair.x), factor(pair.y)}; };
#pragma unroll
  for (int b = 0; b < kBlocks; ++b)
    x.block[b] = {x.block[b].top * factors(y.block[b].top), x.block[b].bottom * factors(y.block[b].bottom)};
  return x;
}

// A job's taps, and the inputs before its sequence if it starts there. They are stored after the state's loads have
// been issued, so that all share one trip to memory.
class ConvolutionStart {
 public:
  DEVICE ConvolutionStart(const Params& params, const ChunkInfo& info, int first_row) : row_(first_row + lane() % 16) {
    if constexpr (kConv) {
      const Job& job = info.job;
      if (!job.band.has_row(first_row)) return;
      const int value = job.band.first_value() + row_;
      const bool starts = info.chunk.count > 0 && info.chunk.token == job.start;
      taps_ = StoredTaps::of(params, 2 * params.key_heads * kKeyDim + job.band.head() * kValueDim + value);
#pragma unroll
      for (int i = 0; i < kLongestWindow; ++i)
        if (starts) window_[i] = value_window(params, job.sequence, job.band.head(), i)[value];
    }
  }

  DEVICE void store(Convolution& conv) const {
    if (kConv && lane() < 16) {
      conv.taps[row_] = taps_.halved();
#pragma unroll
      for (int i = 0; i < kLongestWindow; ++i) conv.window[i][row_] = window_[i];
    }
    if (kConv) __syncwarp();
  }

 private:
  const int row_;
  StoredTaps taps_ = {};
  Input window_[kLongestWindow] = {};
};

// Near a sequence's start, the rows before a tile hold another's tokens. This puts its history there.
DEVICE void restore_window(const ChunkInfo& info, const Convolution& conv, ValueTiles& tiles, int first_row) {
  const int position = info.chunk.token - info.job.start, value = first_row + lane() % 16;
  if (!kConv || position >= kLongestWindow) return;
  for (int entry = position + lane() / 16; entry < kLongestWindow; entry += 2)
    *reinterpret_cast<Input*>(ValueTile::at(tiles, entry - kLongestWindow - position, value)) =
        conv.window[entry][value];
  fence_proxy_async();
  __syncwarp();
}

// The convolution's SiLU waits for the scan's first product, which hides it, unless a write gate has to follow.
constexpr bool kLateSilu = kConv && !kChannelGates;

DEVICE Tokens silu_of(Tokens x) {
  const auto silu = [](float2 sums) { return float2{Taps::silu(sums.x), Taps::silu(sums.y)}; };
#pragma unroll
  for (FragC& block : x.block) block = {silu(block.top), silu(block.bottom)};
  return x;
}

// What the chunk's tokens write.
DEVICE Tokens load_values(ValueTiles& tiles, const Convolution& conv, const ValueRows& rows) {
  Tokens x = load_tokens<ValueTile>(tiles, rows.own);
  if constexpr (kConv) {
    const Tokens near = load_tokens<ValueTile>(tiles, rows.near), far = load_tokens<ValueTile>(tiles, rows.far);
    const Taps top = conv.taps[rows.own.channel + lane_row()], bottom = conv.taps[rows.own.channel + lane_row() + 8];
    const auto convolve = [](const Taps& taps, float2 far, float2 near, float2 own) {
      return float2{taps(far.x, far.y, near.x, near.y), taps(far.y, near.x, near.y, own.y)};
    };
#pragma unroll
    for (int b = 0; b < kBlocks; ++b)
      x.block[b] = {convolve(top, far.block[b].top, near.block[b].top, x.block[b].top),
                    convolve(bottom, far.block[b].bottom, near.block[b].bottom, x.block[b].bottom)};
    if constexpr (!kLateSilu) x = silu_of(x);
  }
  if constexpr (kChannelGates)
    x = scaled_by(x, load_tokens<WriteTile>(tiles, rows.own), [](float w) { return write_gate(w); });
  return x;
}

// A tile's rows past a chunk's end may hold anything.
DEVICE Tokens first_tokens(Tokens x, int count) {
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    const auto is_token = [&](int, int column) { return 8 * b + column < count; };
    x.block[b] = {masked(x.block[b].top, is_token), masked(x.block[b].bottom, is_token)};
  }
  return x;
}

// The warp no longer needs its values, so its output replaces them in the tile.
template <bool kMayBeShort>
DEVICE void hand_over(const Tokens& x, const Params& params, const ChunkInfo& info, ValueTiles& tiles,
                      const LaneRow<ValueTiles>& row) {
  if (is_handed_over(!kMayBeShort || info.chunk.count == kChunk)) {
#pragma unroll
    for (int b = 0; b < kBlocks; b += 2) {
      const FragC &early = x.block[b], &late = x.block[b + 1];
      stmatrix<true>(ValueTile::row(tiles, row, 8 * b),
                     pack<Handed>({early.top, late.top}, {early.bottom, late.bottom}));
    }
    if constexpr (!kNorm) fence_proxy_async();
  } else if (info.job.band.has_row(row.channel)) {
    const Chunk chunk = info.chunk;
    Output* first = params.out + params.out_strides(chunk.token, info.job.band.head()) + info.job.band.first_value() +
                    row.channel + lane_row();
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int token = i / 2 * 8 + lane_column() + i % 2;
      const FragC& block = x.block[i / 2];
      if (token >= chunk.count) continue;
      first[params.out_strides(token)] = from_float<Output>(i % 2 ? block.top.y : block.top.x);
      first[params.out_strides(token) + 8] = from_float<Output>(i % 2 ? block.bottom.y : block.bottom.x);
    }
  }
}
