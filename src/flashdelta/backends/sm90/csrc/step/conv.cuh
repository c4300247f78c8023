// The short convolution of q, k and v, one warp each, and everything that it keeps for later calls.
#pragma once

#include "locate.cuh"
#include "shared.cuh"

// The first of the convolution's channels for this warp's head of q, k or v.
DEVICE int first_channel(const Params& params, const Place& place) {
  return (place.warp * params.key_heads + (place.warp < 2 ? place.key_head : place.head)) * kDim;
}

template <class T> DEVICE T* window_at(T* history, const HistoryStrides& strides, int slot, int channel) {
  return history + slot * strides.slot + channel * strides.channel;
}

DEVICE History* recorded_input(const Params& params, const Row& row, int record, int channel) {
  return params.journal_inputs + (i64(row.home) * params.capacity + record) * params.channels() + channel;
}

// Slides along a row's tokens.
class Convolution {
 public:
  DEVICE Convolution(const Params& params, const Place& place, const Row& row, Shared& shared, const Batch& batch) {
    if constexpr (kConv) {
      const int channel = first_channel(params, place);
      const auto* weights = reinterpret_cast<const Narrow<Tap>*>(params.conv_weight + (channel + 4 * lane()) * kWidth);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) weights_[i] = weights[i].widen();
      bias_ = params.conv_bias ? gather_channels(params.conv_bias + channel) : Quad{};
      if (batch.first == 0) {
        load_window(params, row, channel);
      } else {
#pragma unroll
        for (int i = 0; i < kWindow; ++i) window_[i] = shared.tokens[(kBatch - kWindow + i) % kBatch].inputs[place.warp][lane()].widen();
      }
    }
  }

  DEVICE void keep_window(const Place& place, Shared& shared) const {
#pragma unroll
    for (int i = 0; kConv && i < kWindow; ++i) shared.earlier[place.warp][i].own() = window_[i];
  }

  DEVICE Quad operator()(const Quad& input) {
    if constexpr (!kConv) return input;
    const Quad output = Quad::of([&](int channel) {
      float total = bias_.at[channel];
#pragma unroll
      for (int tap = 0; tap < kWidth; ++tap) {
        const int weight = channel * kWidth + tap;
        total = fmaf(weights_[weight / 4].at[weight % 4], (tap < kWindow ? window_[tap % kWindow] : input).at[channel], total);
      }
      return total * sigmoid(total);
    });
#pragma unroll
    for (int i = 0; i < kWindow; ++i) window_[i] = i + 1 < kWindow ? window_[(i + 1) % kWindow] : input;
    return output;
  }

 private:
  static constexpr int kWidth = kWindow + 1;

  // The newest inputs are those on the journal's path, and the pool has the rest.
  DEVICE void load_window(const Params& params, const Row& row, int channel) {
    const HistoryStrides& strides = params.history_strides;
    u64 path = row.path;
    int entry = row.history_offset + kWindow;
#pragma unroll
    for (int i = kWindow - 1; i >= 0; --i) {
      const History* input = nullptr;
      i64 stride = strides.channel;
      if (kJournal && path) {
        const int newest = 63 - __clzll(path);
        input = recorded_input(params, row, newest, channel), stride = 1, path ^= u64(1) << newest;
      } else if (params.history && row.history >= 0) {
        input = window_at(params.history, strides, row.history, channel) + --entry * strides.entry;
      }
      window_[i] = input ? gather_channels(input, stride) : Quad{};
    }
  }

  Quad weights_[kWidth], bias_, window_[kWindow];
};

// One block of each head writes for v, and one of each key head for q and k.
DEVICE void save_inputs(const Params& params, const Place& place, const Row& row, Shared& shared, const Batch& batch) {
  if constexpr (kConv) {
    const bool is_first_of_group = place.head * params.key_heads == place.key_head * params.heads;
    if (!params.history || place.share > 0 || place.warp > 2 || (place.warp < 2 && !is_first_of_group)) return;
    const int channel = first_channel(params, place);
    const auto input = [&](int step) {
      return step < 0 ? shared.earlier[place.warp][kWindow + step].own() : shared.tokens[step].inputs[place.warp][lane()].widen();
    };
    const auto store_window = [&](auto* window, const HistoryStrides& strides, int last) {
#pragma unroll
      for (int i = 0; i < kWindow; ++i) scatter_channels(window + i * strides.entry, strides.channel, input(last + 1 - kWindow + i));
    };

    const HistoryStrides& strides = params.history_strides;
    if (row.target >= 0 && (kVerify ? batch.first == 0 : batch.first + batch.count == row.length))
      store_window(window_at(params.history, strides, row.target, channel), strides, kVerify ? -1 : batch.count - 1);
    if constexpr (kJournal) {
      for (int step = 0; step < batch.count && row.first_record >= 0; ++step)
        store_channels(recorded_input(params, row, row.first_record + batch.first + step, channel), input(step));
    } else if (kVerify && params.rolling) {
      History* entries = window_at(params.history, strides, row.home, channel) + (batch.first + kWindow - 1) * strides.entry;
      for (int step = batch.first || !batch.count ? 0 : 1 - kWindow; step < batch.count; ++step)
        scatter_channels(entries + step * strides.entry, strides.channel, input(step));
    } else if (kSnapshots && params.snapshot_history) {
      const HistoryStrides& saved = params.saved_history_strides;
      for (int step = 0; step < batch.count; ++step) {
        const Token& token = shared.tokens[step];
        SavedHistory* window = window_at(params.snapshot_history, saved, token.snapshot_place, channel);
        if (token.snapshot_place >= 0) store_window(window + token.snapshot_column * saved.column, saved, step);
      }
    }
  }
}
