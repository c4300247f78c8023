// A warp's 16 rows of a state on the tensor cores, to fp32 accuracy.
//
// Each operand is split into a high and a low tf32 part, and the products of the parts are added. Tensor cores truncate
// as they add, which would shrink a state a little at every flush. So a sum is short and starts from zero, and
// ordinary additions, which round, bring the sums together.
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
      const int cell = held_cell(quad + lane() / 4 % 2, lane() / 8);
      const Quad early_key = early.key.cells[cell], late_key = late.key.cells[cell];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Parts<float2> keys = split<true>(float2{early_key.at[i], late_key.at[i]});
        const FragC small = mma_m16n8k8_tf32(updates.high, keys.low, mma_m16n8k8_tf32(updates.low, keys.high));
        const FragC change = mma_m16n8k8_tf32(updates.high, keys.high, small);
        state.rows[0][quad].at[i] += change.top.x, state.rows[0][quad + 1].at[i] += change.top.y;
        state.rows[1][quad].at[i] += change.bottom.x, state.rows[1][quad + 1].at[i] += change.bottom.y;
      }
    }
  }
}

struct Reads { Quad first, second; };

// The state by kSets sets of eight vectors. Lanes 4 n to 4 n + 3 give the quads of each set's vector n, as
// vector(set, quad), and each gets its product with four of the warp's rows, in order.
//
// The state is the right operand, which takes its registers as they lie. The left one has room for two sets, or for
// both parts of one.
template <int kSets, class F> DEVICE Reads read_sets(const State& state, F vector) {
  static_assert(kSets <= 2, "a fragment has 16 rows");
  Quad top = {}, bottom = {};
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    if (quad % 2 == 0 || kSets == 2) scheduling_barrier();
    const Quad first = vector(0, quad), last = vector(kSets - 1, quad);
    FragC sums[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Parts<FragC> left = split<true>(FragC{half_of(first, half), half_of(last, half)});
      if (kSets == 1) left.high.bottom = left.low.top;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float2 entries = half_of(state.rows[r][quad], half);
        if (kSets == 2) sums[r] = mma_m16n8k8_tf32(left.low, entries, sums[r]);
        sums[r] = mma_m16n8k8_tf32(left.high, split<false>(entries).low, sums[r]);
        sums[r] = mma_m16n8k8_tf32(left.high, entries, sums[r]);
      }
    }
    top = top + Quad{sums[0].top.x, sums[1].top.x, sums[0].top.y, sums[1].top.y};
    bottom = bottom + Quad{sums[0].bottom.x, sums[1].bottom.x, sums[0].bottom.y, sums[1].bottom.y};
  }
  return kSets == 2 ? Reads{top, bottom} : Reads{top + bottom};
}
