// What both kernels are compiled for, and the arithmetic that they share. `variant.py` defines the macros.
#pragma once

#include <ptx.cuh>

using Input = Q_TYPE;
using Gate = G_TYPE;
using Beta = BETA_TYPE;
using Write = W_TYPE;
using Rate = A_LOG_TYPE;
using Bias = DT_BIAS_TYPE;
using Output = OUT_TYPE;
using Source = SOURCE_TYPE;
using Target = TARGET_TYPE;
using Snapshot = SNAPSHOTS_TYPE;
using Tap = CONV_WEIGHT_TYPE;
using ConvBias = CONV_BIAS_TYPE;
using History = HISTORY_TYPE;
using SavedHistory = SNAPSHOT_HISTORY_TYPE;
using NormWeight = NORM_WEIGHT_TYPE;
using NormGate = NORM_GATE_TYPE;
using Stride = STRIDE;
static_assert(kSame<K_TYPE, Input> && kSame<V_TYPE, Input>, "q, k and v are read as one type");

constexpr bool kChannelDecay = CHANNEL_DECAY;  // KDA and GDN-2
constexpr bool kChannelGates = CHANNEL_GATES;  // GDN-2
constexpr bool kBounded = BOUNDED;
constexpr bool kSoftplus = SOFTPLUS;
constexpr bool kActivatedDecay = !kBounded && !kSoftplus;
constexpr bool kRawBeta = RAW_BETA;
constexpr bool kKeyMajor = KEY_MAJOR;  // states are [K, V] in memory
constexpr bool kAlignedStates = ALIGNED_STATES;
constexpr bool kSnapshots = SNAPSHOTS;
constexpr bool kNorm = NORM;
constexpr bool kConv = CONV_WIDTH > 0;
constexpr int kWindow = kConv ? CONV_WIDTH - 1 : 1;  // never zero, so that it can size arrays

constexpr int kKeyDim = KEY_DIM;
constexpr int kValueDim = VALUE_DIM;

constexpr u32 kFullMask = 0xffffffff;
constexpr float kLog2E = 1.4426950409f;
constexpr float kL2Epsilon = 1e-6f;
// 2^-160 is zero in fp32, so this floor changes no decay, and it keeps infinities out of sums.
constexpr float kLog2DecayFloor = -160.f;

template <class T> DEVICE T shfl(T x, int source) { return __shfl_sync(kFullMask, x, source); }

// The assembler recomputes what follows from the lane inside hot loops, unless it has been through a shuffle.
template <bool kPins> DEVICE int pinned(int x) { return kPins ? shfl(x, lane()) : x; }

DEVICE float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(kFullMask, x, distance);
  return x;
}

// Adds up several sums over kLanes lanes that are kStep apart, and leaves a lane with one, in their order. Each
// exchange halves the sums that a lane still has.
template <int kLanes, int kStep = 1, int kCount> DEVICE float sum_across(float (&sums)[kCount]) {
#pragma unroll
  for (int distance = kLanes / 2 * kStep, half = kCount / 2; distance >= kStep; distance /= 2, half /= 2) {
    const bool upper = lane() & distance;
#pragma unroll
    for (int r = 0; r < half; ++r)
      sums[r] =
          (upper ? sums[r + half] : sums[r]) + __shfl_xor_sync(kFullMask, upper ? sums[r] : sums[r + half], distance);
    if (half == 0) sums[0] += __shfl_xor_sync(kFullMask, sums[0], distance);
  }
  return sums[0];
}

DEVICE float warp_max(float x) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) x = fmaxf(x, __shfl_xor_sync(kFullMask, x, distance));
  return x;
}

template <class T> DEVICE float to_float(T x) {
  if constexpr (kSame<T, f32>) return x;
  else return unpack<T>(x.bits).x;
}

template <class T> DEVICE T from_float(float x) {
  if constexpr (kSame<T, f32>) return x;
  else return {u16(pack<T>({x, 0.f}))};
}

DEVICE float sigmoid(float x) { return rcp_approx(1.f + ex2_approx(-kLog2E * x)); }
DEVICE float write_gate(float w) { return kRawBeta ? sigmoid(w) : w; }

// exp(A_log), with A_log clamped to `LOG_RATES` of `spec/problem.py`. Any excess is added to the softplus's argument.
struct DecayRate {
  float rate, excess;

  DEVICE explicit DecayRate(float log_rate)
      : rate(ex2_approx(-kLog2E * max_nan(-max_nan(log_rate, -80.f), -64.f))),
        excess(kSoftplus ? fmaxf(log_rate - 64.f, 0.f) : 0.f) {}
};

// The options that cost too little to be worth a variant.
struct Scalars {
  SCALARS_FIELDS  // from `add_scalars` in variant.py

      DEVICE float erase_gate(float beta) const {
    return kRawBeta ? beta_factor * sigmoid(beta) : beta;
  }
  DEVICE float inverse_norm(float squares) const { return l2norm ? rsqrt_approx(squares + kL2Epsilon) : 1.f; }
};
