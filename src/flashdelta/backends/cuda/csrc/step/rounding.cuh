// The three ways in which a store narrows a state's entries. Each turns a quad of a thread's row into what is stored.
#pragma once

#include "../dither.cuh"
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

// `resumed.pair(row, quad, half, nearest)` gives two entries as they were loaded.
template <class T, class Resumed> class Unstalled {
 public:
  DEVICE Unstalled(const Resumed& resumed, const Channels& key)
      : resumed_(resumed), guard_(salt_of(key.at) + resumed.sum()) {}

  DEVICE PackedQuad<T> operator()(const Quad& x, int row, int quad, u32 first_entry) const {
    const auto pair = [&](int half) {
      const float2 entries = {x.at[2 * half], x.at[2 * half + 1]};
      return guard_.pack(entries, resumed_.pair(row, quad, half, pack<T>(entries)), first_entry / 2 + half);
    };
    return {pair(0), pair(1)};
  }

 private:
  const Resumed& resumed_;
  const StallGuard<T> guard_;
};
