// Stochastic rounding of 16-bit states.
#pragma once

#include "vector.cuh"

constexpr u32 kOwnState = 64;  // numbers the store of a row's own state, after those of its snapshots

// The noise of one store of one head: a random linear function of the entry, which costs one instruction.
template <class T> struct Dither {
  static constexpr bool kOn = kStochastic && !kSame<T, f32>;
  static constexpr int kDropped = kSame<T, bf16> ? 16 : 13;
  static constexpr float kScale = kSame<T, bf16> ? 1.f : 0x1p-112f;  // lines fp16's subnormals up with fp32's
  u32 offset = 0, slope = 0;

  DEVICE Dither(const Params& params, const Place& place, u32 store) {
    if constexpr (kOn) {
      const u64 seed = *params.rounding_seed;
      offset = mix(mix(seed + mix(seed >> 32)) + place.head * (kOwnState + 1) + store + 1);
      slope = mix(offset);
    }
  }

  // Moves each of four entries to one of the two values around it that T can hold.
  DEVICE Quad operator()(const Quad& x, u32 first_entry) const {
    if constexpr (!kOn) return x;
    return Quad::of([&](int i) {
      const u32 noise = (slope * (first_entry + i) + offset) >> (32 - kDropped);
      const u32 bits = (__float_as_uint(x.at[i] * kScale) + noise) >> kDropped << kDropped;
      return x.at[i] == x.at[i] ? __uint_as_float(bits) * (1 / kScale) : x.at[i];
    });
  }

  static DEVICE u32 mix(u32 word) {
    word = (word ^ word >> 16) * 0x85ebca6b;
    word = (word ^ word >> 13) * 0xc2b2ae35;
    return word ^ word >> 16;
  }
};
