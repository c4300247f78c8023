// A warp's 16 rows of a state on the tensor cores, to fp32 accuracy.
//
// Each operand is split into a high and a low tf32 part, and the products of the parts are added. Tensor cores truncate
// as they add, which would shrink a state a little at every flush. So a sum is short, starts from zero and takes its
// small terms first, and ordinary additions, which round, bring the sums together.
#pragma once

#include "recurrence.cuh"

template <class T> struct Parts { T high, low; };

// Truncating costs less, since a tensor core does it to whatever it is given. One of a product's operands is rounded,
// so that the product of the low parts has no bias, and can be left out.
template <bool kRounds> DEVICE Parts<float2> split(float2 x) {
  const auto high = [](float y) { return kRounds ? cvt_tf32(y) : truncate_to_tf32(y); };
  const float2 upper = {high(x.x), high(x.y)};
  return {upper, {x.x - upper.x, x.y - upper.y}};
}

template <bool kRounds> DEVICE Parts<FragC> split(const FragC& x) {
  const Parts<float2> top = split<kRounds>(x.top), bottom = split<kRounds>(x.bottom);
  return {{top.high, bottom.high}, {top.low, bottom.low}};
}

DEVICE float2 half_of(const Quad& x, int half) { return {x.at[2 * half], x.at[2 * half + 1]}; }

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
      scheduling_barrier();
      const int cell = 4 * (quad + lane() / 4 % 2) + lane() / 8;
      const Quad early_key = early.key.cells[cell], late_key = late.key.cells[cell];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Parts<float2> keys = split<false>(float2{early_key.at[i], late_key.at[i]});
        const FragC small = mma_m16n8k8_tf32(updates.high, keys.low, mma_m16n8k8_tf32(updates.low, keys.high));
        const FragC change = mma_m16n8k8_tf32(updates.high, keys.high, small);
        state.rows[0][quad].at[i] += change.top.x, state.rows[0][quad + 1].at[i] += change.top.y;
        state.rows[1][quad].at[i] += change.bottom.x, state.rows[1][quad + 1].at[i] += change.bottom.y;
      }
    }
  }
}

// The state by eight vectors. Lanes 4 n to 4 n + 3 give vector n's quads, as vector(quad), and each gets its product
// with four of the warp's rows, in order.
//
// The state is the right operand, which takes its registers as they lie. The left one has room for both parts of each
// vector.
template <class F> DEVICE Quad read_eight(const State& state, F vector) {
  Quad total = {};
#pragma unroll
  for (int first = 0; first < kQuads; first += 2) {
    scheduling_barrier();
    FragC vectors[4], sums[kRows] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Parts<float2> parts = split<true>(half_of(vector(first + i / 2), i % 2));
      vectors[i] = {parts.high, parts.low};
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (kChannelGates) scheduling_barrier();
      const auto entries = [&](int i) { return half_of(state.rows[r][first + i / 2], i % 2); };
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[r] = mma_m16n8k8_tf32(vectors[i], split<false>(entries(i)).low, sums[r]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[r] = mma_m16n8k8_tf32(vectors[i], entries(i), sums[r]);
      total.at[r % 2] += sums[r].top.x + sums[r].bottom.x, total.at[2 + r % 2] += sums[r].top.y + sums[r].bottom.y;
    }
  }
  return total;
}
