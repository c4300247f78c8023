// The three ways in which a store narrows a state's entries. Each turns a quad of a thread's row into what is stored.
#pragma once

#include "../dither.cuh"
#include "decay.cuh"
#include "shared.cuh"

constexpr u32 kOwnState = 64;  // numbers the store of a sequence's own state, after those of its snapshots

template <class T> struct ToNearest {
  DEVICE PackedQuad<T> operator()(const Quad& x, int, int, u32) const { return PackedQuad<T>::of(x); }
};

// A seed dithers every entry, by a random linear function of its index.
template <class T> class Seeded {
 public:
  DEVICE Seeded(u64 seed, u32 head, u32 store)
      : offset_(mix(mix(seed + mix(seed >> 32)) + head * (kOwnState + 1) + store + 1)), slope_(mix(offset_)) {}

  DEVICE PackedQuad<T> operator()(const Quad& x, int, int, u32 first_entry) const {
    return PackedQuad<T>::of(Quad::of([&](int i) {
      return x.at[i] == x.at[i] ? dithered<T>(x.at[i], slope_ * (first_entry + i) + offset_) : x.at[i];
    }));
  }

 private:
  const u32 offset_, slope_;
};

// The product of the decays since a state was resumed. Of a per-channel one, lane c has cells c and 32 + c.
struct TotalDecay {
  Channels factors = Channels::of([](int) { return 1.f; });

  DEVICE void add(const KeyCells<kChannelDecay>& decay) {
    const Quad first = decay.cells[kChannelDecay ? lane() : 0],
               last = decay.cells[kChannelDecay ? kCells - 32 + lane() : 0];
    const Channels encoded = Channels::of([&](int i) { return (i < 4 ? first : last).at[i % 4]; });
    factors = factors * encoded.map([](float x) { return decode_decay(x); });
  }

  // For one half of a quad that this thread holds.
  template <class T> DEVICE u32 changes(int quad, int half) const {
    if constexpr (!kChannelDecay) return pack<T>({factors.at[0] - 1.f, factors.at[0] - 1.f});
    const float* own = factors.at + held_cell(quad, 0) / 32 * 4 + 2 * half;
    return shfl(pack<T>({own[0] - 1.f, own[1] - 1.f}), held_cell(quad));
  }
};

// `unwritten.pair(row, quad, half, nearest)` gives two entries as decay alone would have left them.
template <class T, class Unwritten> class Unstalled {
 public:
  DEVICE Unstalled(const Unwritten& unwritten, const Channels& key)
      : unwritten_(unwritten), guard_(salt_of(key.at) + unwritten.resumed_sum) {}

  DEVICE PackedQuad<T> operator()(const Quad& x, int row, int quad, u32 first_entry) const {
    const auto pair = [&](int half) {
      const float2 entries = {x.at[2 * half], x.at[2 * half + 1]};
      const u32 nearest = pack<T>(entries), unmoved = set_eq_x2<T>(nearest, unwritten_.pair(row, quad, half, nearest));
      return guard_.pack(entries, unmoved, first_entry / 2 + half);
    };
    return {pair(0), pair(1)};
  }

 private:
  const Unwritten& unwritten_;
  const StallGuard<T> guard_;
};
