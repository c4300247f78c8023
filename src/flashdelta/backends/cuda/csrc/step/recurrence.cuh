// The delta rule on a thread's part of a state.
#pragma once

#include "norm.cuh"
#include "records.cuh"
#include "state.cuh"

// Of the lanes that hold the same rows, this many end a reduction with each row's sum.
constexpr int kLanesPerRow = kLanesAcross / kRows;

// Calls visit(entry, row, quad, i) on each of this thread's entries.
template <class F> DEVICE void for_each_entry(State& state, F visit) {
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    if (kRecords && kChannelDecay && quad == kQuads / 2) scheduling_barrier();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(state.rows[r][quad].at[i], r, quad, i);
    }
  }
}

template <bool kPresent> DEVICE void decay_state(State& state, const KeyCells<kPresent>& decay) {
  if constexpr (kChannelDecay) {
    for_each_entry(state, [&](float& entry, int, int quad, int i) {
      const float encoded = decay.held(quad).at[i];
      const float one_if_slow = __uint_as_float(int(__float_as_uint(encoded)) >> 31 & __float_as_uint(1.f));
      entry = fmaf(entry, encoded, entry * one_if_slow);
    });
  } else if (const float encoded = decay.cells[0].at[0]; is_slow(encoded)) {
    for_each_entry(state, [&](float& entry, int, int, int) { entry = fmaf(entry, encoded, entry); });
  } else {
    for_each_entry(state, [&](float& entry, int, int, int) { entry *= encoded; });
  }
}

// The product of this lane's row with vector(quad).
template <class F> DEVICE float read_state(const State& state, F vector) {
  float sums[kRows] = {};
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    if (kRecords && kChannelDecay && quad == kQuads / 2) scheduling_barrier();
    const Quad x = vector(quad);
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums[r] = state.rows[r][quad].dot(x, sums[r]);
  }
  return sum_across<kLanesAcross, kAcrossStep>(sums);
}

DEVICE void write_state(State& state, const KeyCells<>& key, const float (&updates)[kRows]) {
  for_each_entry(state,
                 [&](float& entry, int r, int quad, int i) { entry = fmaf(updates[r], key.held(quad).at[i], entry); });
}

// The states that a tree has set aside. A thread reads only what it wrote, so they need no barrier.
struct Forks {
  State states[kTree ? kMostForks : 1];  // in local memory
  Channels decays[kTree && kRoundsSnapshots ? kMostForks : 1];

  DEVICE void pass(State& state, TotalDecay& decayed, int fork) {
    if constexpr (kRoundsSnapshots) {
      if (fork > 0) decays[fork - 1] = decayed.factors;
      if (fork < 0) decayed.factors = decays[-fork - 1];
    }
    if (kSharesFork && (fork == 1 || fork == -1)) {
#pragma unroll
      for (int index = 0; index < kRows * kQuads; ++index) {
        Quad &held = state.rows[index / kQuads][index % kQuads], &kept = step_memory().fork[index][threadIdx.x];
        if (fork > 0) kept = held;
        else held = kept;
      }
    } else if (fork > 0) {
      states[fork - 1] = state;
    } else if (fork < 0) {
      state = states[-fork - 1];
    }
  }
};

DEVICE void run_tokens(State& state, TotalDecay& decayed, const Held& resumed, Forks& forks, const Params& params,
                       const Place& place, const Sequence& seq, Shared& shared, const TokenTile& tile) {
  const int value = pinned<kRoundsSnapshots>(place.first_value() + lane_across() / kLanesPerRow);
  const bool is_row_leader = lane() / kAcrossStep % kLanesPerRow == 0;
#pragma unroll 1  // a small batch would wait longer for more instructions than they save
  for (int t = 0; t < tile.count; ++t) {
    Token& token = shared.tokens[t];
    if constexpr (kTree) forks.pass(state, decayed, tile.node(t).fork);
    decay_state(state, token.decay), decayed.add(token.decay);
    if (kRecords) scheduling_barrier();
    const float erased = read_state(state, [&](int quad) {
      return kChannelGates ? token.key().held(quad) * token.erase.held(quad) : token.key().held(quad);
    });
    const float update = token.update(value, erased);
    float updates[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) updates[r] = shfl(update, lane_at(r * kLanesPerRow));
    if (kRecords) scheduling_barrier();  // there are no registers to hold the key
    write_state(state, token.key(), updates);

    if (kRecords) scheduling_barrier();
    const float output = read_state(state, [&](int quad) { return token.query().held(quad); });
    if (is_row_leader) write_output(params, place, shared, tile.at(t), t, value, seq.is_muted() ? 0.f : output);
    if (kRecords && seq.first_record >= 0 && is_row_leader)
      recorded_updates(params, place, seq.ring, seq.first_record + tile.step(t))[value] = from_float<Recorded>(update);
    store_snapshot(state, resumed, decayed, token, params, place, tile.step(t));
  }
}
