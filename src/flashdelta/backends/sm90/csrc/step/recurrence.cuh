// The delta rule on a thread's part of a state.
#pragma once

#include "journal.cuh"
#include "norm.cuh"
#include "state.cuh"

// Of the eight lanes that hold the same rows, this many end a reduction with each row's sum.
constexpr int kLanesPerRow = 8 / kRows;

// Calls visit(entry, row, quad, i) on each of this thread's entries.
template <class F> DEVICE void for_each_entry(State& state, F visit) {
#pragma unroll
  for (int quad = 0; quad < 4; ++quad) {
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

// The product of this lane's row with vector(quad). Each exchange halves the rows that a lane still sums.
template <class F> DEVICE float read_state(const State& state, F vector) {
  float sums[kRows] = {};
#pragma unroll
  for (int quad = 0; quad < 4; ++quad) {
    const Quad x = vector(quad);
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums[r] = state.rows[r][quad].dot(x, sums[r]);
  }
#pragma unroll
  for (int distance = 4, half = kRows / 2; distance > 0; distance /= 2, half /= 2) {
    const bool upper = lane() & distance;
#pragma unroll
    for (int r = 0; r < half; ++r)
      sums[r] =
          (upper ? sums[r + half] : sums[r]) + __shfl_xor_sync(kFullMask, upper ? sums[r] : sums[r + half], distance);
    if (half == 0) sums[0] += __shfl_xor_sync(kFullMask, sums[0], distance);
  }
  return sums[0];
}

DEVICE void write_state(State& state, const KeyCells<>& key, const float (&updates)[kRows]) {
  for_each_entry(state,
                 [&](float& entry, int r, int quad, int i) { entry = fmaf(updates[r], key.held(quad).at[i], entry); });
}

DEVICE void fold(State& state, TotalDecay& decayed, const Place& place, Shared& shared, int records) {
#pragma unroll 1
  for (int index = 0; kJournal && index < records; ++index) {
    Record& record = shared.records[index];
    float updates[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) updates[r] = (&record.update[place.first_value()])[r];
    decay_state(state, record.decay), decayed.add(record.decay);
    write_state(state, record.key, updates);
  }
}

DEVICE void run_tokens(State& state, TotalDecay& decayed, const Held& resumed, const Params& params, const Place& place,
                       const Sequence& seq, Shared& shared, const TokenTile& tile) {
  const int value = place.first_value() + lane() % 8 / kLanesPerRow;
  const bool is_row_leader = lane() % kLanesPerRow == 0;
#pragma unroll kUnroll
  for (int t = 0; t < tile.count; ++t) {
    Token& token = shared.tokens[t];
    decay_state(state, token.decay), decayed.add(token.decay);
    const float erased = read_state(state, [&](int quad) {
      return kChannelGates ? token.key().held(quad) * token.erase.held(quad) : token.key().held(quad);
    });
    const float update = kChannelGates ? token.write[value] * token.value(value) - erased
                                       : token.strength * (token.value(value) - erased);
    float updates[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) updates[r] = kRows == 1 ? update : shfl(update, lane() / 8 * 8 + r * kLanesPerRow);
    write_state(state, token.key(), updates);

    const float output = read_state(state, [&](int quad) { return token.query().held(quad); });
    if (is_row_leader) write_output(params, place, shared, tile.token + t, t, value, seq.is_muted() ? 0.f : output);
    if (kJournal && seq.first_record >= 0 && is_row_leader)
      record_at(params, place, seq, seq.first_record + tile.first + t)[kRecordUpdate + value] = update;
    store_snapshot(state, resumed, token, params, place, tile.first + t);
  }
}
