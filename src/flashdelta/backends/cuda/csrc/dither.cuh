// Rounding of 16-bit states that keeps slow decay. See docs/numerics.md.
#pragma once

#include "variant.cuh"

DEVICE u32 mix(u32 word) {
  word = (word ^ word >> 16) * 0x85ebca6b;
  word = (word ^ word >> 13) * 0xc2b2ae35;
  return word ^ word >> 16;
}

// A hash of a key, of which each lane of a warp brings some neighbouring channels.
template <int kCount> DEVICE u32 salt_of(const float (&key)[kCount]) {
  u32 sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum += (__float_as_uint(key[i]) >> 16) * (2 * (kCount * lane() + i) + 1);
  return __reduce_add_sync(kFullMask, sum);
}

// Moves a number to one of the two values around it that T can hold, by the top bits of the noise.
template <class T> DEVICE float dithered(float x, u32 noise) {
  constexpr int kDropped = kSame<T, bf16> ? 16 : 13;
  constexpr float kScale = kSame<T, bf16> ? 1.f : 0x1p-112f;  // lines fp16's subnormals up with fp32's
  const u32 bits = __float_as_uint(x * kScale) + (noise >> (32 - kDropped));
  return __uint_as_float(bits >> kDropped << kDropped) * (1 / kScale);
}

// What a pair of resumed entries would round to if they had only decayed. `changes` are the factors less one.
template <class T> DEVICE u32 decayed_pair(u32 resumed, u32 changes) { return fma_x2<T>(resumed, changes, resumed); }

// Rounds to nearest, but dithers the entries that no write has moved, which would round the same way at every store.
//
// The salt is the latest key's plus the resumed bits of 8 value rows, so a repeated key gets new noise once any of
// those entries has moved. Steps of the golden ratio spread their noise evenly, which leaves no gap for all to stay in.
template <class T> class StallGuard {
 public:
  DEVICE explicit StallGuard(u32 salt) : offset_(mix(salt)) {}

  // `unmoved` has all ones in the half of each such entry.
  DEVICE u32 pack(float2 x, u32 unmoved, u32 pair_index) const {
    return (at_random(x, offset_ + pair_index * 0x9e3779b9) & unmoved) | (::pack<T>(x) & ~unmoved);
  }

 private:
  static DEVICE u32 at_random(float2 x, u32 noise) {
    if constexpr (kSame<T, f16>) return ::pack<T>({dithered<T>(x.x, noise), dithered<T>(x.y, noise)});
    else return __byte_perm(__float_as_uint(x.x) + (noise >> 16), __float_as_uint(x.y) + (noise >> 16), 0x7632);
  }

  const u32 offset_;
};

// Only a state that was resumed from the dtype that it is stored in can fail to move.
template <class T> constexpr bool kMayStall = !kSame<T, f32> && kSame<T, Source>;
