// Runs a tile of drafts without changing the state. It is the chunked form of docs/design.md, solved by substitution.
//
// The state is read by the erasers and queries of four tokens at once. A lane then has one of those for four
// values, and adds what the earlier tokens of the tile wrote.
#pragma once

#include "recurrence.cuh"
#include "tensor.cuh"

constexpr int kBlockTokens = 4;

// The products between tokens need no state, so they are made while it is on its way. A warp takes a key.
DEVICE void relate_tokens(const Place& place, Shared& shared, const TokenTile& tile) {
#pragma unroll 1
  for (int own = place.warp; own < tile.count; own += kWarps) {
    Quad key = shared.tokens[own].key().own();
#pragma unroll 1
    for (int first = own; first < tile.count; first += 2) {
      float sums[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Token& token = shared.tokens[min(first + i, tile.count - 1)];
        if (first + i > own) key = key * token.factors();
        sums[2 * i + 1] = key.dot(kChannelGates ? token.key().own() * token.erase.own() : token.key().own());
        sums[2 * i] = key.dot(token.query().own());
      }
      const float sum = sum_across<32>(sums);
      if (lane() % 8 == 0) shared.relations[own].products[first + lane() / 16][lane() / 8 % 2] = sum;
    }
  }
  if (place.warp != kWarps - 1) return;
  Quad kept = {1.f, 1.f, 1.f, 1.f};
#pragma unroll 1
  for (int t = 0; t < tile.count; ++t) {
    kept = kept * shared.tokens[t].factors();
    if (kChannelDecay || lane() == 0) shared.relations[t].kept.own() = kept;
  }
}

DEVICE Quad plus_product(const Quad& sum, float factor, const Quad& x) {
  return Quad::of([&](int i) { return fmaf(factor, x.at[i], sum.at[i]); });
}

// Each token's updates replace its values. No sum takes in a later token, which may hold NaN.
DEVICE void run_blocks(const State& state, const Params& params, const Place& place, const Sequence& seq,
                       Shared& shared, const TokenTile& tile) {
  const int own = lane() / 8, erases = lane() / 4 % 2, cell = place.first_value() / 16 * 4 + lane() % 4;
#pragma unroll 1
  for (int first = 0; first < tile.count; first += kBlockTokens) {
    const int t = min(first + own, tile.count - 1);
    Token& token = shared.tokens[t];
    Quad read = read_eight(state, [&](int quad) {
      Quad x = token.vectors[erases].held(quad);
      if (kChannelGates && erases) x = x * token.erase.held(quad);
      return kChannelDecay ? x * shared.relations[t].kept.held(quad) : x;
    });
    if (!kChannelDecay) read = read * shared.relations[t].kept[0];

#pragma unroll 1
    for (int earlier = 0; earlier < first; ++earlier)
      read = plus_product(read, shared.relations[earlier].products[t][erases], shared.tokens[earlier].values(cell));
    const Quad written = kChannelGates ? token.values(cell) * token.write.cells[cell] : token.values(cell);
    const float strength = kChannelGates ? 1.f : token.strength;
    Quad update;
#pragma unroll
    for (int i = 0; i < kBlockTokens; ++i) {
      update = plus_product(written, -1.f, read) * strength;
      const Quad theirs = update.map([&](float x) { return shfl(x, 8 * i + 4 + lane() % 4); });
      const float product = shared.relations[min(first + i, t)].products[t][erases];
      if (own >= i + erases) read = plus_product(read, product, theirs);
    }

    __syncwarp();  // lanes past the tile's end have read its last values
    if (first + own < tile.count && !erases) {
      write_outputs(params, place, shared, tile.at(t), t, cell, seq.is_muted() ? Quad{} : read);
    } else if (first + own < tile.count) {
      token.values(cell) = update;
      Recorded* updates = recorded_updates(params, place, seq.ring, seq.first_record + tile.step(t));
      if (seq.first_record >= 0)
        reinterpret_cast<PackedQuad<Recorded>*>(updates)[cell] = PackedQuad<Recorded>::of(update);
    }
    __syncwarp();
  }
}

// Takes the state through a tile that has run, for the next one.
DEVICE void apply_blocks(State& state, const Place& place, Shared& shared) {
#pragma unroll 1
  for (Token& token : shared.tokens) {
    float updates[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) updates[r] = token.value(place.first_value() + r);
    decay_state(state, token.decay);
    write_state(state, token.key(), updates);
  }
}
