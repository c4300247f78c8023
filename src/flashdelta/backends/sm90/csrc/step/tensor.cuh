// A warp's 16 rows of a state on the tensor cores, to fp32 accuracy.
//
// Each operand is split into a high and a low tf32 part, and a product is three: all but that of the low parts. Tensor
// cores truncate as they add, so a sum is short, starts from zero and takes its small terms first, and
// ordinary additions, which round, bring the sums together.
#pragma once

#include "recurrence.cuh"

template <class T> struct Parts { T high, low; };

// One of a product's operands is split by rounding, so that the term which is left out has no bias. The larger one is
// split by truncating, which costs less.
template <bool kRounds> DEVICE Parts<float2> split(float2 x) {
  const auto high = [](float y) { return kRounds ? cvt_tf32(y) : truncate_to_tf32(y); };
  const float2 upper = {high(x.x), high(x.y)};
  return {upper, {x.x - upper.x, x.y - upper.y}};
}

template <bool kRounds> DEVICE Parts<FragC> split(const FragC& x) {
  const Parts<float2> top = split<kRounds>(x.top), bottom = split<kRounds>(x.bottom);
  return {{top.high, bottom.high}, {top.low, bottom.low}};
}

DEVICE FragC small_terms(const Parts<FragC>& a, const Parts<float2>& b, FragC sum = {}) {
  return mma_m16n8k8_tf32(a.high, b.low, mma_m16n8k8_tf32(a.low, b.high, sum));
}

// Takes the state through a tile of records, eight at a time.
DEVICE void fold(State& state, TotalDecay& decayed, const Place& place, Shared& shared, u32 present) {
  if (!present) return;
  decay_state(state, shared.records_decay), decayed.add(shared.records_decay);
#pragma unroll 1
  for (int first = 0; present >> first; first += 8) {
    Record &early = shared.records[first + lane() % 4], &late = (&early)[4];
    const int value = place.first_value();
    const Parts<FragC> updates = split<true>(FragC{{early.decayed_update(value), late.decayed_update(value)},
                                                   {early.decayed_update(value + 1), late.decayed_update(value + 1)}});
    // A lane's two columns of a product are the same entry of two quads, so one load of a key serves four products.
#pragma unroll
    for (int quad = 0; quad < kQuads; quad += 2) {
      const int cell = 4 * (quad + lane() / 4 % 2) + lane() / 8;
      const Quad early_key = early.key.cells[cell], late_key = late.key.cells[cell];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Parts<float2> keys = split<false>(float2{early_key.at[i], late_key.at[i]});
        const FragC change = mma_m16n8k8_tf32(updates.high, keys.high, small_terms(updates, keys));
        state.rows[0][quad].at[i] += change.top.x, state.rows[0][quad + 1].at[i] += change.top.y;
        state.rows[1][quad].at[i] += change.bottom.x, state.rows[1][quad + 1].at[i] += change.bottom.y;
      }
    }
  }
}

// The state by eight vectors. Four lanes give each one's quads, as vector(quad).
template <class F> DEVICE FragC read_eight(const State& state, F vector) {
  FragC total = {};
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    const Quad x = vector(quad), &top = state.rows[0][quad], &bottom = state.rows[1][quad];
    const Parts<FragC> left = split<false>(FragC{{top.at[0], top.at[1]}, {bottom.at[0], bottom.at[1]}});
    const Parts<FragC> right = split<false>(FragC{{top.at[2], top.at[3]}, {bottom.at[2], bottom.at[3]}});
    const Parts<float2> first = split<true>(float2{x.at[0], x.at[1]}), second = split<true>(float2{x.at[2], x.at[3]});
    FragC sum = small_terms(right, second, small_terms(left, first));
    sum = mma_m16n8k8_tf32(right.high, second.high, mma_m16n8k8_tf32(left.high, first.high, sum));
    total.top.x += sum.top.x, total.top.y += sum.top.y, total.bottom.x += sum.bottom.x, total.bottom.y += sum.bottom.y;
  }
  return total;
}
