// The short convolution of q, k and v, one warp each.
#pragma once

#include "locate.cuh"
#include "shared.cuh"

constexpr int kWidth = kWindow + 1;

// The first of this lane's channels, counted as the convolution counts them.
DEVICE u32 first_channel(const Params& params, const Place& place, int part) {
  const u32 head = part < 2 ? place.key_head(params) : place.head;
  return (part * params.key_heads + head) * kKeyDim + head * (dim_of(part) - kKeyDim) + kLaneChannels * lane();
}

DEVICE History* recorded_input(const Params& params, const Sequence& seq, u32 draft, u32 channel) {
  static_assert(!(kJournal && kConv) || kSame<JOURNAL_INPUTS_TYPE, History>, "recorded inputs continue the history");
  History* inputs = reinterpret_cast<History*>(params.journal_inputs);
  return inputs + params.journal_inputs_strides(seq.home, draft) + channel;
}

struct Taps {
  PackedChannels<Tap> weights[kWidth];  // by channel, then by tap
  PackedChannels<ConvBias> biases;
};

DEVICE Taps fetch_taps(const Params& params, const Place& place) {
  Taps taps = {};
  if (!has_channels(dim_of(place.warp))) return taps;
  const u32 channel = first_channel(params, place, place.warp);
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    taps.weights[i] = reinterpret_cast<const PackedChannels<Tap>*>(params.conv_weight + channel * kWidth)[i];
  if (params.conv_bias) taps.biases = *reinterpret_cast<const PackedChannels<ConvBias>*>(params.conv_bias + channel);
  return taps;
}

// The inputs before the sequence. The newest are a journal's accepted drafts, and the pool has the rest.
DEVICE void load_window(const Params& params, const Place& place, const Sequence& seq, Shared& shared, u64 path) {
  const HistoryStrides& strides = params.history_strides;
  const u32 channel = first_channel(params, place, place.warp);
  History window[kWindow][kLaneChannels] = {};
  if (params.history && seq.history >= 0 && has_channels(dim_of(place.warp))) {
    const History* entry = params.history + strides(seq.history, channel, seq.history_offset + kWindow);
#pragma unroll
    for (int i = kWindow - 1; i >= 0; --i) {
      const bool is_recorded = kJournal && path;
      const int newest = 63 - __clzll(path | 1);
      const History* input = is_recorded ? recorded_input(params, seq, newest, channel) : entry -= strides.entry;
      path &= ~(u64(1) << newest);
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c, input += is_recorded ? 1 : strides.channel) window[i][c] = *input;
    }
  }
#pragma unroll
  for (int i = 0; i < kWindow; ++i)
    shared.earlier[place.warp][i].own() = Channels::of([&](int c) { return to_float(window[i][c]); });
}

DEVICE Channels input_at(int part, Shared& shared, int t) {
  return t < 0 ? shared.earlier[part][kWindow + t].own() : shared.tokens[t].inputs[part][lane()].widen();
}

// That of the token which token t of the tile follows at a distance of `back`.
DEVICE Channels input_before(int part, Shared& shared, const TokenTile& tile, int t, int back) {
  if (!kTree || t < 0) return input_at(part, shared, t - back);
  const int step = tile.node(t).steps[back];
  return step < 0 ? input_at(part, shared, step) : shared.tokens[t].inputs[3 * back + part][lane()].widen();
}

// The same for one channel, which any lane may hold.
DEVICE float channel_before(int part, Shared& shared, const TokenTile& tile, int t, int back, int channel) {
  const int step = kTree ? tile.node(t).steps[back] : t - back;
  if (step < 0) return shared.earlier[part][kWindow + step][channel];
  const auto* inputs = kTree ? shared.tokens[t].inputs[3 * back + part] : shared.tokens[step].inputs[part];
  return to_float(reinterpret_cast<const Input*>(inputs)[channel]);
}

// Makes the end of a full tile the next one's window.
DEVICE void slide_window(const Place& place, Shared& shared) {
#pragma unroll
  for (int i = 0; i < kWindow; ++i)
    if (place.warp < 3) shared.earlier[place.warp][i].own() = input_at(place.warp, shared, kTileTokens - kWindow + i);
}

// Convolves one token after another, with the window in registers.
class Convolution {
 public:
  DEVICE Convolution(const Taps& taps, const Place& place, Shared& shared) : taps_(taps) {
#pragma unroll
    for (int i = 0; kConv && i < kWindow; ++i) window_[i] = input_at(place.warp, shared, i - kWindow);
  }

  DEVICE void follow_ancestors(const Place& place, Shared& shared, const TokenTile& tile, int t) {
#pragma unroll
    for (int i = 0; kConv && i < kWindow; ++i) window_[i] = input_before(place.warp, shared, tile, t, kWindow - i);
  }

  DEVICE Channels operator()(const Channels& input) {
    if constexpr (!kConv) return input;
    window_[kWindow] = input;
    const Channels output = Channels::of([&](int channel) {
      float total = taps_.biases.widen().at[channel];
#pragma unroll
      for (int tap = 0, weight = channel * kWidth; tap < kWidth; ++tap, ++weight)
        total = fmaf(taps_.weights[weight / kLaneChannels].widen().at[weight % kLaneChannels], window_[tap].at[channel],
                     total);
      return total * sigmoid(total);
    });
#pragma unroll
    for (int i = 0; i < kWindow; ++i) window_[i] = window_[i + 1];
    return output;
  }

 private:
  const Taps& taps_;
  Channels window_[kWidth];
};
