// One channel's convolution and its SiLU.
#pragma once

#include "../vector.cuh"
#include "params.cuh"

// They are halved, because SiLU(2 x) = x + x tanh(x).
struct alignas(16) Taps {
  float weights[kMostTaps], bias;

  // The inputs are oldest first.
  DEVICE float operator()(float first, float second, float third, float own) const {
    float x = bias;
    if constexpr (kWindow > 2) x = fmaf(weights[0], first, x);
    if constexpr (kWindow > 1) x = fmaf(weights[1], second, x);
    return fmaf(weights[3], own, fmaf(weights[2], third, x));
  }

  static DEVICE float silu(float sum) { return fmaf(sum, tanh_approx(sum), sum); }
  static DEVICE float exact_silu(float sum) { return 2.f * sum * sigmoid(2.f * sum); }
};

// As they were loaded. Widening waits for the loads.
struct StoredTaps {
  static constexpr int kUnused = kLongestWindow - kWindow;
  struct alignas(kUnused ? sizeof(Tap) : kMostTaps * sizeof(Tap)) Weights { Tap at[kWindow + 1]; } weights;
  ConvBias bias;

  static DEVICE StoredTaps of(const Params& params, int channel) {
    const Weights weights = reinterpret_cast<const Weights*>(params.conv_weight)[channel];
    return {weights, params.conv_bias ? params.conv_bias[channel] : ConvBias{}};
  }

  DEVICE Taps halved() const {
    Taps taps = {{}, 0.5f * to_float(bias)};
#pragma unroll
    for (int i = 0; i <= kWindow; ++i) taps.weights[kUnused + i] = 0.5f * to_float(weights.at[i]);
    return taps;
  }
};
