// Rounding of 16-bit states that keeps slow decay. See docs/numerics.md.
#pragma once

#include "variant.cuh"

DEVICE u32 mix(u32 word) {
  word = (word ^ word >> 16) * 0x85ebca6b;
  word = (word ^ word >> 13) * 0xc2b2ae35;
  return word ^ word >> 16;
}

// A hash of a key, of which each lane of a warp brings four neighbouring channels.
DEVICE u32 salt_of(const float (&key)[4]) {
  u32 sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) sum += (__float_as_uint(key[i]) >> 16) * (2 * (4 * lane() + i) + 1);
  return __reduce_add_sync(kAllLanes, sum);
}

// The noise of one store of one head: a random linear function of the entry, which costs one instruction.
template <class T> struct Dither {
  static constexpr int kDropped = kSame<T, bf16> ? 16 : 13;
  static constexpr float kScale = kSame<T, bf16> ? 1.f : 0x1p-112f;  // lines fp16's subnormals up with fp32's
  u32 offset, slope;

  DEVICE explicit Dither(u32 salt) : offset(mix(salt)), slope(mix(offset)) {}

  // Moves a number to one of the two values around it that T can hold.
  DEVICE float operator()(float x, u32 entry) const {
    const u32 noise = (slope * entry + offset) >> (32 - kDropped);
    return __uint_as_float((__float_as_uint(x * kScale) + noise) >> kDropped << kDropped) * (1 / kScale);
  }

  // The same, but only for those of two neighbouring entries whose nearest values pass unmoved(bits, which).
  template <class F> DEVICE float2 where(float2 x, u32 entry, F unmoved) const {
    const u32 bits = pack<T>(x);
    const float2 nearest = unpack<T>(bits);
    return {unmoved(bits, 0) && x.x == x.x ? (*this)(x.x, entry + __float_as_uint(nearest.x)) : x.x,
            unmoved(bits, 1) && x.y == x.y ? (*this)(x.y, entry + 1 + __float_as_uint(nearest.y)) : x.y};
  }
};

// Only a state that was resumed from the dtype that it is stored in can fail to move.
template <class T> constexpr bool kMayStall = !kSame<T, f32> && kSame<T, Source>;
