// The decay gate, to fp32 accuracy, and how a decay is applied.
#pragma once

#include "params.cuh"

// Accurate relative to its own value, which log(1 + exp(x)) is not for slow decays.
DEVICE float softplus(float x) {
  const float e = ex2_approx(-kLog2E * fabsf(x));
  // A minimax fit of log(1 + e) / e on [0, 1], within 2.2e-7.
  float series = -0.109022767f + e * (0.0449865309f - e * 0.00877892184f);
  series = -0.499981803f + e * (0.332840634f + e * (-0.245368633f + e * (0.178471991f + e * series)));
  return fmaxf(x, 0.f) + (series * e + 1.f) * e;
}

// `gate` already has its bias added.
DEVICE float log2_decay(const Params& params, float gate, const DecayRate& head) {
  if constexpr (kBounded) gate = params.scalars.lower_bound * sigmoid(head.rate * gate);
  if constexpr (kSoftplus) gate = -head.rate * softplus(gate + head.excess);
  return max_nan(kLog2E * gate, kLog2DecayFloor);
}

// A factor near 1 would round the same way at every token, so it is encoded as factor - 1, with the sign bit set.
DEVICE float encode_decay(float log2_factor) {
  const float x = log2_factor * (1 / kLog2E);
  const float change = x + x * x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f))));
  return x <= 0.f && x > -0.0625f ? __uint_as_float(__float_as_uint(change) | 0x80000000) : ex2_approx(log2_factor);
}

DEVICE bool is_slow(float encoded) { return int(__float_as_uint(encoded)) < 0; }
DEVICE float decode_decay(float encoded) { return is_slow(encoded) ? 1.f + encoded : encoded; }
DEVICE bool forgets_fast(float encoded) { return is_slow(encoded) ? encoded < -0x1p-6f : encoded < 1.f; }
