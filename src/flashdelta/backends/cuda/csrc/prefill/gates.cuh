// The decay gate, as cheaply as bf16 products allow.
#pragma once

#include "fragment.cuh"
#include "params.cuh"

// One head's decay gate. It returns the log2 decay times a constant factor.
struct DecayGate {
  float input_scale, output_scale;

  DEVICE DecayGate(const Params& params, int head, float factor) {
    const float rate = params.A_log ? rate_of(params, head).rate : 1.f;
    input_scale = kBounded ? -kLog2E * rate : kLog2E;
    output_scale = (kSoftplus ? -rate : kLog2E) * factor;
    if constexpr (kBounded) output_scale = rcp_approx(output_scale * params.scalars.lower_bound);
  }

  static DEVICE DecayRate rate_of(const Params& params, int head) { return DecayRate(to_float(params.A_log[head])); }

  DEVICE float bias(const Params& params, int head, int channel) const {
    const float given =
        params.dt_bias ? to_float(params.dt_bias[kChannelDecay ? head * kKeyDim + channel : head]) : 0.f;
    return input_scale * (kSoftplus ? given + rate_of(params, head).excess : given);
  }

  DEVICE float operator()(float g, float bias) const {
    if constexpr (kActivatedDecay) return g * output_scale;
    const float x = fmaf(g, input_scale, bias);
    if constexpr (kBounded) return rcp_approx(fmaf(ex2_approx(x), output_scale, output_scale));
    // A minimax fit of log2(1 + e) / e on [0, 1], within 7e-5. The hardware logarithm would lose slow decays.
    const float e = ex2_approx(-fabsf(x));
    const float series = kLog2E + e * (-0.71813675f + e * (0.44611677f + e * (-0.23279721f + e * 0.06218894f)));
    return fmaf(series, e, fmaxf(x, 0.f)) * output_scale;
  }
};
