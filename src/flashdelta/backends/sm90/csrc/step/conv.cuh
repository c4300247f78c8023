// The short convolution of q, k and v, one warp each, and everything that it keeps for later calls.
#pragma once

#include "locate.cuh"
#include "shared.cuh"

constexpr int kWidth = kWindow + 1;

// The first of this lane's channels, counted as the convolution counts them.
DEVICE u32 first_channel(const Params& params, const Place& place) {
  static_assert(kKeyDim == kValueDim, "heads of q, k and v are counted as equally wide");
  return (place.warp * params.key_heads + (place.warp < 2 ? place.key_head(params) : place.head)) * kKeyDim +
         4 * lane();
}

DEVICE History* recorded_input(const Params& params, const Sequence& seq, u32 record, u32 channel) {
  static_assert(!(kJournal && kConv) || kSame<JOURNAL_INPUTS_TYPE, History>, "recorded inputs continue the history");
  History* inputs = reinterpret_cast<History*>(params.journal_inputs);
  return inputs + (u64(u32(seq.home)) * params.capacity + record) * params.channels + channel;
}

struct Taps {
  PackedQuad<Tap> weights[kWidth];  // by channel, then by tap
  PackedQuad<ConvBias> biases;
};

DEVICE Taps fetch_taps(const Params& params, const Place& place) {
  Taps taps = {};
  const u32 channel = first_channel(params, place);
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    taps.weights[i] = reinterpret_cast<const PackedQuad<Tap>*>(params.conv_weight + channel * kWidth)[i];
  if (params.conv_bias) taps.biases = *reinterpret_cast<const PackedQuad<ConvBias>*>(params.conv_bias + channel);
  return taps;
}

// The inputs before the sequence. The newest are those on the journal's path, and the pool has the rest.
DEVICE void load_window(const Params& params, const Place& place, const Sequence& seq, Shared& shared) {
  const HistoryStrides& strides = params.history_strides;
  const u32 channel = first_channel(params, place);
  History window[kWindow][4] = {};
  if (params.history && seq.history >= 0) {
    const History* entry = params.history + strides(seq.history, channel, seq.history_offset + kWindow);
    u64 path = seq.path;
#pragma unroll
    for (int i = kWindow - 1; i >= 0; --i) {
      const bool is_recorded = kJournal && path;
      const int newest = 63 - __clzll(path | 1);
      const History* input = is_recorded ? recorded_input(params, seq, newest, channel) : entry -= strides.entry;
      path &= ~(u64(1) << newest);
#pragma unroll
      for (int c = 0; c < 4; ++c, input += is_recorded ? 1 : strides.channel) window[i][c] = *input;
    }
  }
#pragma unroll
  for (int i = 0; i < kWindow; ++i)
    shared.earlier[place.warp][i].own() = Quad::of([&](int c) { return to_float(window[i][c]); });
}

DEVICE Quad input_at(const Place& place, Shared& shared, int t) {
  return t < 0 ? shared.earlier[place.warp][kWindow + t].own() : shared.tokens[t].inputs[place.warp][lane()].widen();
}

// Makes the end of a full tile the next one's window.
DEVICE void slide_window(const Place& place, Shared& shared) {
#pragma unroll
  for (int i = 0; kConv && i < kWindow; ++i)
    if (place.warp < 3) shared.earlier[place.warp][i].own() = input_at(place, shared, kTileTokens - kWindow + i);
}

// Convolves one token after another, with the window in registers.
class Convolution {
 public:
  DEVICE Convolution(const Taps& taps, const Place& place, Shared& shared) : taps_(taps) {
#pragma unroll
    for (int i = 0; kConv && i < kWindow; ++i) window_[i] = input_at(place, shared, i - kWindow);
  }

  DEVICE Quad operator()(const Quad& input) {
    if constexpr (!kConv) return input;
    window_[kWindow] = input;
    const Quad output = Quad::of([&](int channel) {
      float total = taps_.biases.widen().at[channel];
#pragma unroll
      for (int tap = 0, weight = channel * kWidth; tap < kWidth; ++tap, ++weight)
        total = fmaf(taps_.weights[weight / 4].widen().at[weight % 4], window_[tap].at[channel], total);
      return total * sigmoid(total);
    });
#pragma unroll
    for (int i = 0; i < kWindow; ++i) window_[i] = window_[i + 1];
    return output;
  }

 private:
  const Taps& taps_;
  Quad window_[kWidth];
};

template <class T> DEVICE void store_entry(T* entry, const HistoryStrides& strides, const Quad& input) {
#pragma unroll
  for (int c = 0; c < 4; ++c, entry += strides.channel) *entry = from_float<T>(input.at[c]);
}

// Stores the window that ends at token `last` of the tile.
template <class T>
DEVICE void store_window(T* entry, const HistoryStrides& strides, const Place& place, Shared& shared, int last) {
#pragma unroll
  for (int i = 1 - kWindow; i <= 0; ++i, entry += strides.entry)
    store_entry(entry, strides, input_at(place, shared, last + i));
}

// A head's last CTA saves v, and a key head's last CTA saves q and k. The first is busy with the norm.
DEVICE void save_inputs(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                        const TokenTile& tile, bool is_last) {
  if (!kConv || !params.history || place.warp > 2) return;
  if (place.warp < 2 ? cluster_ctarank() != params.group * kCtasPerHead - 1 : place.cta != kCtasPerHead - 1) return;
  const u32 channel = first_channel(params, place);
  const HistoryStrides& strides = params.history_strides;
  if (seq.target >= 0 && (kVerify ? tile.first == 0 : is_last))
    store_window(params.history + strides(seq.target, channel, 0), strides, place, shared,
                 kVerify ? -1 : tile.count - 1);

  const bool rolls = kVerify && kRolling;
#pragma unroll 1
  for (int t = rolls && tile.first == 0 && tile.count > 0 ? 1 - kWindow : 0; t < tile.count; ++t) {
    if (kJournal && seq.first_record >= 0) {
      History* input = recorded_input(params, seq, seq.first_record + tile.first + t, channel);
      *reinterpret_cast<PackedQuad<History>*>(input) = PackedQuad<History>::of(input_at(place, shared, t));
    } else if (rolls) {
      History* entry = params.history + strides(seq.home, channel, tile.first + t + kWindow - 1);
      store_entry(entry, strides, input_at(place, shared, t));
    } else if (kSnapshots && shared.tokens[t].snapshot.slot >= 0) {
      const auto [saved_slot, column] = shared.tokens[t].snapshot;
      const HistoryStrides& saved = params.snapshot_history_strides;
      SavedHistory* window = params.snapshot_history + saved(saved_slot, channel, 0) + u64(column) * saved.column;
      store_window(window, saved, place, shared, t);
    }
  }
}
