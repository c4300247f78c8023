// How many tokens it takes a head to forget. A run that starts from zeros that long before a cut needs no state.
//
// The schedule plans by an estimate. Each job then finds its own start from a bound, so a poor estimate costs only
// time.
#pragma once

#include "../vector.cuh"
#include "gates.cuh"

constexpr float kForgottenLog2 = -24.5f;  // the half covers the error of the gates
constexpr int kNeverForgets = 1 << 28;
constexpr int kLongestChannelSearch = 256;  // tokens. With per-channel decay, the search is about as slow as the scan

// One head's log2 decays. A lane holds a token's, or with per-channel decay four channels'.
class HeadDecay {
 public:
  DEVICE HeadDecay(const Params& params, int head) : params_(params), head_(head), gate_(params, head, 1.f) {
    if (kChannelDecay && !has_channels(kKeyDim)) return;
    biases_ = Quad::of([&](int i) { return gate_.bias(params, head, kChannelDecay ? 4 * lane() + i : 0); });
  }

  DEVICE float of_token(int token) const { return gate_(to_float(*at(token)), biases_.at[0]); }
  DEVICE Quad raw_channels(int token) const { return load_channels(at(token), kKeyDim); }
  DEVICE Quad of_channels(const Quad& raw) const {
    return Quad::of([&](int i) { return gate_(raw.at[i], biases_.at[i]); });
  }

 private:
  DEVICE const Gate* at(int token) const { return params_.g + params_.g_strides(token, head_); }

  const Params& params_;
  const int head_;
  const DecayGate gate_;
  Quad biases_ = {};
};

constexpr int kSamplingLanes = kChannelDecay ? 32 : 8;

// The time in chunks that a warm-up is likely to take, from a sample of a sequence's gates. A warp calls this, with a
// head for each `kSamplingLanes` of its lanes.
DEVICE int expected_warm_up(const Params& params, const Sequence& seq, int head) {
  constexpr int kSamples = kChannelDecay ? 32 : 64;
  constexpr int kScreened = kKeyDim < 128 ? 8 : 12;  // as many as there are registers for
  constexpr float kSteepest = -8.f;                  // a rare steep gate says little about the tokens before a cut
  const HeadDecay decay(params, head);
  const auto sample = [&](int index, int of) { return seq.start + seq.length / of * index; };
  float rate = 0.f;
  if constexpr (kChannelDecay) {
    const auto slowest_of = [](const Quad& x) {
      return warp_max(has_channels(kKeyDim) ? fmaxf(fmaxf(x.at[0], x.at[1]), fmaxf(x.at[2], x.at[3])) : -1e30f);
    };
    // Most heads have a channel that is slow at every token, which shows at the cost of one gate.
    Quad fastest = decay.raw_channels(seq.start);
#pragma unroll
    for (int index = 1; index < kScreened; ++index) {
      const Quad raw = decay.raw_channels(sample(index, kScreened));
      fastest = Quad::of(
          [&](int i) { return kActivatedDecay ? fminf(fastest.at[i], raw.at[i]) : fmaxf(fastest.at[i], raw.at[i]); });
    }
    if (slowest_of(decay.of_channels(fastest)) > -0.1f) return kNeverForgets;
    Quad sums = {};
#pragma unroll 8
    for (int index = 0; index < kSamples; ++index) {
      const Quad gates = decay.of_channels(decay.raw_channels(sample(index, kSamples)));
      sums = Quad::of([&](int i) { return sums.at[i] + fmaxf(gates.at[i], kSteepest); });
    }
    rate = -slowest_of(sums) / kSamples - 0.5f;  // erases make the bound grow by about this much
  } else if (params.scalars.l2norm) {
    float sum[1] = {};
#pragma unroll
    for (int index = 0; index < kSamples; index += kSamplingLanes)
      sum[0] += fmaxf(decay.of_token(sample(index + lane() % kSamplingLanes, kSamples)), kSteepest);
    rate = -sum_across<kSamplingLanes>(sum) / kSamples;
  }
  const float chunks = -kForgottenLog2 / (rate * kChunk);
  const bool forgets = rate > 0.f && chunks < (kChannelDecay ? kLongestChannelSearch / kChunk - 2 : kNeverForgets);
  return forgets ? (int(chunks) + 1) * (kChannelDecay ? 2 : 1) : kNeverForgets;
}

// With a unit key and beta from 0 to 2, an erase lengthens no row of a state. So the decays bound what is left of one.
DEVICE int scalar_warm_up_start(const Params& params, const Job& job) {
  constexpr int kBatch = 8;
  const HeadDecay decay(params, job.band.head());
  float left = 0.f;
#pragma unroll 1
  for (int end = job.first; end > 0; end -= 32 * kBatch) {
    float gates[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int token = job.start + max(end - 32 * (i + 1) + lane(), 0);
      gates[i] = decay.of_token(token);
      const float beta = kRawBeta ? 1.f : to_float(params.beta[params.beta_strides(token, job.band.head())]);
      if (!(beta >= 0.f && beta <= 2.f)) gates[i] = __uint_as_float(0x7f800000);
    }
    int start = -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      left += warp_sum(gates[i]);
      if (start < 0 && left <= kForgottenLog2) start = max(end - 32 * (i + 1), 0);
    }
    if (start >= 0) return start;
  }
  return 0;
}

// Per-channel decays alone bound nothing, because an erase moves a state between channels and so can dodge them. This
// runs the recurrence backwards on magnitudes, which bounds what is left of a row's sum of them for any keys and gates.
DEVICE int channel_warm_up_start(const Params& params, const Job& job) {
  const HeadDecay decay(params, job.band.head());
  const auto magnitudes = [](const Quad& x) { return x.map([](float entry) { return fabsf(entry); }); };
  Quad left = Quad::of([](int) { return has_channels(kKeyDim) ? 1.f : 0.f; });
#pragma unroll 1
  for (int start = job.first - kChunk; start > max(job.first - kLongestChannelSearch, 0); start -= kChunk) {
#pragma unroll 4
    for (int token = job.start + start + kChunk - 1; token >= job.start + start; --token) {
      const Quad key =
          magnitudes(load_channels(params.k + params.k_strides(token, job.band.head() / params.group), kKeyDim));
      const Beta* beta = params.beta + params.beta_strides(token, job.band.head());
      const Quad raw = kChannelGates ? load_channels(beta, kKeyDim) : Quad::of([&](int) { return to_float(*beta); });
      const Quad eraser = key * magnitudes(raw.map([&](float x) { return params.scalars.erase_gate(x); }));
      const Quad gates = decay.of_channels(decay.raw_channels(token));
      const float norm = params.scalars.inverse_norm(warp_sum(key.dot(key)));
      const float moved = warp_sum(key.dot(left)) * norm * norm;
      left = Quad::of([&](int i) { return ex2_approx(gates.at[i]) * fmaf(eraser.at[i], moved, left.at[i]); });
    }
    const float sum = left.at[0] + left.at[1] + left.at[2] + left.at[3];
    if (__all_sync(kFullMask, sum <= ex2_approx(kForgottenLog2))) return start;
  }
  return 0;
}

// Where a job may start from zeros, or 0 if it has to start with its sequence. A warp calls this.
DEVICE int warm_up_start(const Params& params, const Job& job) {
  if constexpr (kChannelDecay) return channel_warm_up_start(params, job);
  else return scalar_warm_up_start(params, job);
}
