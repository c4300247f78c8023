// One channel's convolution and its SiLU.
#pragma once

#include "../vector.cuh"
#include "params.cuh"

// They are halved, because SiLU(2 x) = x + x tanh(x).
struct alignas(16) Taps {
  float weights[kMostTaps], bias;

  static DEVICE Taps of(const Params& params, int channel) {
    constexpr int kUnused = kLongestWindow - kWindow;
    Taps taps = {};
    const Tap* given = params.conv_weight + channel * (kWindow + 1);
    if constexpr (kUnused == 0) {
      const Quad weights = reinterpret_cast<const PackedQuad<Tap>*>(given)->widen();
#pragma unroll
      for (int i = 0; i < kMostTaps; ++i) taps.weights[i] = 0.5f * weights.at[i];
    } else {
#pragma unroll
      for (int i = kUnused; i < kMostTaps; ++i) taps.weights[i] = 0.5f * to_float(given[i - kUnused]);
    }
    if (params.conv_bias) taps.bias = 0.5f * to_float(params.conv_bias[channel]);
    return taps;
  }

  // The inputs are oldest first.
  DEVICE float operator()(float first, float second, float third, float own) const {
    float x = bias;
    if constexpr (kWindow > 2) x = fmaf(weights[0], first, x);
    if constexpr (kWindow > 1) x = fmaf(weights[1], second, x);
    return fmaf(weights[3], own, fmaf(weights[2], third, x));
  }

  static DEVICE float silu(float sum) { return fmaf(sum, tanh_approx(sum), sum); }
};
