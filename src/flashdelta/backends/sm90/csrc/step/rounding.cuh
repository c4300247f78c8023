// Dithers a state's entries before a store rounds them to 16 bits.
#pragma once

#include "../dither.cuh"
#include "vector.cuh"

constexpr u32 kOwnState = 64;  // numbers the store of a sequence's own state, after those of its snapshots

// The low bytes of four resumed entries, in the order 0, 2, 1, 3.
DEVICE u32 tails_of(const PackedQuad<Source>& x) { return __byte_perm(x.words[0], x.words[1], 0x6240); }

// A seed dithers every entry. Otherwise the latest key dithers those that would round back to what was resumed.
template <class T> class Rounding {
 public:
  DEVICE Rounding(const Params& params, const Place& place, u32 store, const Quad& key, u32 sum)
      : dither_(kSeeded        ? seeded(*params.rounding_seed, place.head, store)
                : kMayStall<T> ? salt_of(key.at) + sum
                               : 0) {}

  DEVICE Quad operator()(const Quad& x, u32 tails, u32 first_entry) const {
    if constexpr (kSeeded) {
      return Quad::of([&](int i) { return x.at[i] == x.at[i] ? dither_(x.at[i], first_entry + i) : x.at[i]; });
    } else if constexpr (kMayStall<T>) {
      const float2 low = dither_.where_unmoved({x.at[0], x.at[1]}, tails, first_entry);
      const float2 high = dither_.where_unmoved({x.at[2], x.at[3]}, tails >> 8, first_entry + 2);
      return {low.x, low.y, high.x, high.y};
    } else {
      return x;
    }
  }

 private:
  static constexpr bool kSeeded = kStochastic && !kSame<T, f32>;
  static DEVICE u32 seeded(u64 seed, u32 head, u32 store) {
    return mix(seed + mix(seed >> 32)) + head * (kOwnState + 1) + store + 1;
  }

  const Dither<T> dither_;
};
