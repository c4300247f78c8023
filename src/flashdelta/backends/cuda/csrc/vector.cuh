// Neighbouring channels, and how the lanes of a warp divide those of a head.
#pragma once

#include "variant.cuh"

template <int kCount> struct alignas(16) Floats {
  float at[kCount];

  template <class F> static DEVICE Floats of(F entry) {
    if constexpr (kCount == 2) return {entry(0), entry(1)};
    else if constexpr (kCount == 4) return {entry(0), entry(1), entry(2), entry(3)};
    else return {entry(0), entry(1), entry(2), entry(3), entry(4), entry(5), entry(6), entry(7)};
  }
  template <class F> DEVICE Floats map(F function) const {
    return of([&](int i) { return function(at[i]); });
  }
  DEVICE Floats operator+(const Floats& other) const {
    return of([&](int i) { return at[i] + other.at[i]; });
  }
  DEVICE Floats operator*(float factor) const {
    return of([&](int i) { return at[i] * factor; });
  }
  DEVICE Floats operator*(const Floats& other) const {
    return of([&](int i) { return at[i] * other.at[i]; });
  }

  DEVICE float dot(const Floats& other, float sum = 0.f) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = fmaf(at[i], other.at[i], sum);
    return sum;
  }
};

// The same, in the dtype that they have in device memory.
template <class T, int kCount> struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Packed {
  static constexpr int kWords = kCount * sizeof(T) / 4;
  u32 words[kWords];

  static DEVICE Packed of(const Floats<kCount>& x) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kSame<T, f32>) packed.words[i] = __float_as_uint(x.at[i]);
      else packed.words[i] = pack<T>({x.at[2 * i], x.at[2 * i + 1]});
    }
    return packed;
  }

  DEVICE Floats<kCount> widen() const {
    if constexpr (kSame<T, f32>) {
      return Floats<kCount>::of([&](int i) { return __uint_as_float(words[i]); });
    } else {
      float2 pairs[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) pairs[i] = unpack<T>(words[i]);
      return Floats<kCount>::of([&](int i) { return i % 2 ? pairs[i / 2].y : pairs[i / 2].x; });
    }
  }
};

using Quad = Floats<4>;
template <class T> using PackedQuad = Packed<T, 4>;

// What one lane holds of a token. Lanes past the end of a head hold zeros.
constexpr int kLaneChannels = LANE_CHANNELS;
using Channels = Floats<kLaneChannels>;
template <class T> using PackedChannels = Packed<T, kLaneChannels>;
static_assert(kKeyDim % 32 == 0 && kValueDim % 32 == 0, "heads are whole runs of 32 channels");
static_assert(kKeyDim <= 32 * kLaneChannels, "a warp holds a key");

DEVICE bool has_channels(int dim) { return dim >= 32 * kLaneChannels || kLaneChannels * lane() < dim; }

// These take the start and the number of a head's channels, and move this lane's.
template <class T> DEVICE void store_channels(T* head, int dim, const Channels& x) {
  if (has_channels(dim)) reinterpret_cast<PackedChannels<T>*>(head)[lane()] = PackedChannels<T>::of(x);
}

template <class T> DEVICE Channels load_channels(const T* head, int dim) {
  return has_channels(dim) ? reinterpret_cast<const PackedChannels<T>*>(head)[lane()].widen() : Channels{};
}

template <class T> DEVICE void fetch_channels(void* cell, const T* head, int dim) {
  constexpr int kBytes = alignof(PackedChannels<T>);
  if (!has_channels(dim)) return void(*static_cast<PackedChannels<T>*>(cell) = {});
#pragma unroll
  for (int byte = 0; byte < sizeof(PackedChannels<T>); byte += kBytes)
    cp_async<kBytes>(static_cast<char*>(cell) + byte, head + kLaneChannels * lane() + byte / sizeof(T));
}

template <class T> DEVICE Channels widen_cell(const void* cell) {
  return static_cast<const PackedChannels<T>*>(cell)->widen();
}
