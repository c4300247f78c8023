// The convolution of queries and keys, which a group of value heads shares, and every head's histories.
//
// A warp takes one piece of one strip of channels. The warp with a sequence's first piece is the only one to read or
// write its history, so it also sets aside the window that the scan needs to convolve the values. The first CTA
// fills the queue instead, which nothing needs until the convolution has ended.
#pragma once

#include "../vector.cuh"
#include "locate.cuh"
#include "queue.cuh"
#include "taps.cuh"

constexpr int kConvolveWarps = 8;
static_assert(kPieceTokens >= kLongestWindow, "only a first piece may reach back into the history");

// Strips of q and k run across heads, so that narrow ones leave no lane idle. Each band of v is a strip too.
DEVICE int shared_channels(const Params& params) { return 2 * params.key_heads * kKeyDim; }
DEVICE int shared_strips(const Params& params) { return u32(shared_channels(params) + kBandRows - 1) / kBandRows; }

// This lane's four channels of one strip of a sequence.
class Inputs {
 public:
  const Band band;  // negative for q and k
  const int dim, channel;

  DEVICE Inputs(const Params& params, const Sequence& seq, int strip, bool is_first_piece)
      : band{strip - shared_strips(params)},
        dim(band.index >= 0           ? kValueDim - band.first_value()
            : 2 * kKeyDim % kBandRows ? shared_channels(params) - strip * kBandRows
                                      : kBandRows),
        channel(4 * lane() + (band.index < 0
                                  ? strip * kBandRows
                                  : shared_channels(params) + band.head() * kValueDim + band.first_value())) {
    const int shared_head = kKeyDim == kBandRows ? strip : u32(channel) / kKeyDim;
    const int part = band.index < 0 ? shared_head >= params.key_heads : 2;
    const Strides strides = params.raw_strides[part];
    const int head = band.index < 0 ? shared_head - part * params.key_heads : band.head();
    const int in_head = band.index < 0 ? channel - shared_head * kKeyDim : band.first_value() + 4 * lane();
    first_ = params.raw[part] + strides(seq.start, head) + in_head;
    stride_ = strides.outer;
    if (!has_channels(dim) || !is_first_piece || !params.history || seq.source < 0) return;
#pragma unroll
    for (int back = 1; back <= kWindow; ++back) {
      const HistoryStrides& by = params.history_strides;
      const History* entry =
          params.history + by(seq.history, channel) + (seq.history_offset + kWindow - back) * by.entry;
      earlier_[back - 1] = Quad::of([&](int c) { return to_float(entry[c * by.inner]); });
    }
  }

  DEVICE PackedQuad<Input> packed(int position) const {
    return *reinterpret_cast<const PackedQuad<Input>*>(first_ + position * stride_);
  }
  DEVICE const Quad& earlier(int back) const { return earlier_[back - 1]; }

  template <class T> DEVICE void store_window(T* history, const HistoryStrides& by, int slot, int end) const {
    if (!has_channels(dim)) return;
    Quad window[kWindow];
#pragma unroll
    for (int i = 0; i < kWindow; ++i) {
      const int position = end - kWindow + i;
      window[i] = position >= 0 ? packed(position).widen() : earlier(1);
#pragma unroll
      for (int back = 2; back <= kWindow; ++back)
        if (position == -back) window[i] = earlier(back);
    }
#pragma unroll
    for (int i = 0; i < 4 * kWindow; ++i)
      history[by(slot, channel + i % 4) + i / 4 * by.entry] = from_float<T>(window[i / 4].at[i % 4]);
  }

 private:
  const Input* first_;
  i64 stride_;
  Quad earlier_[kLongestWindow] = {};
};

DEVICE void convolve_piece(const Params& params, const Sequence& seq, const Inputs& inputs, int first) {
  if (!has_channels(inputs.dim)) return;
  const int count = seq.length - first;
  PackedQuad<Input> raw[kLongestWindow + kPieceTokens] = {};
#pragma unroll
  for (int t = -kWindow; t < kPieceTokens; ++t)
    if (t < 0 ? first > 0 : t < count) raw[kLongestWindow + t] = inputs.packed(first + t);
  Taps taps[4];
#pragma unroll
  for (int c = 0; c < 4; ++c) taps[c] = StoredTaps::of(params, inputs.channel + c).halved();
  Quad window[kMostTaps];
#pragma unroll
  for (int i = 0; i < kLongestWindow; ++i) window[i] = first > 0 ? raw[i].widen() : inputs.earlier(kLongestWindow - i);

  const int channels = shared_channels(params);
  Input* out = params.convolved + i64(seq.start + first) * channels + inputs.channel;
#pragma unroll
  for (int t = 0; t < kPieceTokens; ++t, out += channels) {
    if (t == count) break;
    window[kLongestWindow] = raw[kLongestWindow + t].widen();
    const auto output = [&](int c) {
      const float sum = taps[c](window[0].at[c], window[1].at[c], window[2].at[c], window[3].at[c]);
      return kExactKeys ? Taps::exact_silu(sum) : Taps::silu(sum);
    };
    const Quad result = Quad::of(output);
    *reinterpret_cast<PackedQuad<Input>*>(out) = PackedQuad<Input>::of(result);
    if (const int in_keys = inputs.channel - channels / 2; kExactKeys && in_keys >= 0)
      *reinterpret_cast<Quad*>(exact_key(params, seq.start + first + t, 0) + in_keys) = result;
#pragma unroll
    for (int i = 0; i < kLongestWindow; ++i) window[i] = window[i + 1];
  }
}

DEVICE void save_windows(const Params& params, const Sequence& seq, int strip, int first) {
  const Inputs inputs(params, seq, strip, first == 0);
  const int end = min(first + kPieceTokens, seq.length);
  for (Checkpoint at = {first}; (at = next_checkpoint(params, seq.index, at.position)).position <= end;)
    if (at.slot >= 0)
      inputs.store_window(params.snapshot_history, params.snapshot_history_strides, at.slot, at.position);
  if (first > 0) return;
#pragma unroll
  for (int i = 0; inputs.band.index >= 0 && i < kLongestWindow; ++i)
    store_channels(value_window(params, seq.index, inputs.band.head(), i) + inputs.band.first_value(), inputs.dim,
                   inputs.earlier(kLongestWindow - i));
  if (params.history && seq.target >= 0)
    inputs.store_window(params.history, params.history_strides, seq.target, seq.length);
}

extern "C" __global__ void __launch_bounds__(32 * kConvolveWarps, kExactKeys ? 2 : 3)
    prefill_convolve(const __grid_constant__ Params params) {
  if constexpr (kConv) {
    QueueShared& shared = static_shared_memory<QueueShared>();
    const int warp = shfl(threadIdx.x / 32, 0);
    if (blockIdx.x == 0) zero_shared<kConvolveWarps>(shared);
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    if (blockIdx.x == 0) {
      const Sequence own = threadIdx.x < params.sequences ? params.located[threadIdx.x] : Sequence{};
      return fill_queue<kConvolveWarps>(params, shared, Totals(*params.totals), own, warp);
    }
    const int unit = (blockIdx.x - 1) * kConvolveWarps + warp, strips = shared_strips(params);
    if (unit / strips >= params.totals->convolutions) return;
    const Piece piece = params.convolutions[unit / strips];
    const Sequence seq = params.located[piece.last];
    const int strip = unit % strips;
    convolve_piece(params, seq, Inputs(params, seq, strip, piece.first == 0), piece.first);
    if (piece.first > 0 && next_checkpoint(params, seq.index, piece.first).position > piece.first + kPieceTokens)
      return;
#pragma unroll 1
    for (int each = strip; each < strips + bands_in(params); each += strips)
      save_windows(params, seq, each, piece.first);
  }
}
