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
  return __reduce_add_sync(kFullMask, sum);
}

// The bits of the resumed state are summed over each 8 rows and added to the salt, so a repeated key gets new noise.
DEVICE u32 sum_of_halves(u32 word) { return (word & 0xffff) + (word >> 16); }

// The noise of one store of one head: a random linear function of the entry, which costs one instruction.
template <class T> struct Dither {
  static constexpr int kDropped = kSame<T, bf16> ? 16 : 13;
  static constexpr float kScale = kSame<T, bf16> ? 1.f : 0x1p-112f;  // lines fp16's subnormals up with fp32's
  u32 offset, slope;

  DEVICE explicit Dither(u32 salt) : offset(mix(salt)), slope(mix(offset)) {}

  // Moves a number to one of the two values around it that T can hold.
  DEVICE float operator()(float x, u32 entry) const { return add(x, slope * entry + offset); }

  // Dithers each of two neighbouring entries only if it would round back to the value that was resumed. Bytes 0 and 2
  // of `tails` are those values' low bytes. Comparing only these halves the registers, at the price of also dithering
  // one in 256 of the entries that moved.
  //
  // The noise is hashed again here: linear noise can miss the few values that move an entry, and the salt would then
  // never change.
  DEVICE float2 where_unmoved(float2 x, u32 tails, u32 entry) const {
    const u32 changed = pack<T>(x) ^ tails;
    const auto round = [&](float value, int which) {
      const u32 noise = slope * (entry + which) + offset;
      const bool stays = !(changed & 0xff << 16 * which) && value == value;
      return stays ? add(value, (noise ^ noise >> 16) * 0x85ebca6b) : value;
    };
    return {round(x.x, 0), round(x.y, 1)};
  }

  static DEVICE float add(float x, u32 noise) {
    const u32 bits = __float_as_uint(x * kScale) + (noise >> (32 - kDropped));
    return __uint_as_float(bits >> kDropped << kDropped) * (1 / kScale);
  }
};

// Only a state that was resumed from the dtype that it is stored in can fail to move.
template <class T> constexpr bool kMayStall = !kSame<T, f32> && kSame<T, Source>;
