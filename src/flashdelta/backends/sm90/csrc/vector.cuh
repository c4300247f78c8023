// Four neighbouring channels, which is what one lane holds of a token.
#pragma once

#include "variant.cuh"

static_assert(kKeyDim == 32 * 4 && kValueDim == 32 * 4, "a warp holds a head's channels, four in each lane");

struct alignas(16) Quad {
  float at[4];

  template <class F> static DEVICE Quad of(F entry) { return {entry(0), entry(1), entry(2), entry(3)}; }
  template <class F> DEVICE Quad map(F function) const {
    return of([&](int i) { return function(at[i]); });
  }
  DEVICE Quad operator+(const Quad& other) const {
    return of([&](int i) { return at[i] + other.at[i]; });
  }
  DEVICE Quad operator*(float factor) const {
    return of([&](int i) { return at[i] * factor; });
  }
  DEVICE Quad operator*(const Quad& other) const {
    return of([&](int i) { return at[i] * other.at[i]; });
  }

  DEVICE float dot(const Quad& other, float sum = 0.f) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = fmaf(at[i], other.at[i], sum);
    return sum;
  }
};

// A quad in the dtype that it has in device memory.
template <class T> struct alignas(4 * sizeof(T)) PackedQuad {
  u32 words[sizeof(T)];

  static DEVICE PackedQuad of(const Quad& x) {
    if constexpr (kSame<T, f32>) {
      return {__float_as_uint(x.at[0]), __float_as_uint(x.at[1]), __float_as_uint(x.at[2]), __float_as_uint(x.at[3])};
    } else {
      return {pack<T>({x.at[0], x.at[1]}), pack<T>({x.at[2], x.at[3]})};
    }
  }

  DEVICE Quad widen() const {
    if constexpr (kSame<T, f32>) {
      return Quad::of([&](int i) { return __uint_as_float(words[i]); });
    } else {
      const float2 low = unpack<T>(words[0]), high = unpack<T>(words[1]);
      return {low.x, low.y, high.x, high.y};
    }
  }
};

// These take the start of a head's channels, and move this lane's four.
template <class T> DEVICE void store_channels(T* head, const Quad& x) {
  reinterpret_cast<PackedQuad<T>*>(head)[lane()] = PackedQuad<T>::of(x);
}
template <class T> DEVICE Quad load_channels(const T* head) {
  return reinterpret_cast<const PackedQuad<T>*>(head)[lane()].widen();
}
template <class T> DEVICE void fetch_channels(void* cell, const T* head) {
  cp_async<sizeof(PackedQuad<T>)>(cell, head + 4 * lane());
}
template <class T> DEVICE Quad widen_cell(const void* cell) { return static_cast<const PackedQuad<T>*>(cell)->widen(); }
