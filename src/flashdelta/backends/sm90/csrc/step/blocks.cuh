// Runs a tile of drafts without changing the state. It is the chunked form of docs/design.md, solved by substitution.
//
// The state is read by the erasers and queries of four tokens at once. Each of the four lanes across a row then has
// one token, and adds what the earlier tokens of the tile wrote.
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
        sums[2 * i] = key.dot(kChannelGates ? token.key().own() * token.erase.own() : token.key().own());
        sums[2 * i + 1] = key.dot(token.query().own());
      }
      const float sum = sum_across<32>(sums);
      if (lane() % 8 == 0) reinterpret_cast<float*>(shared.relations[own].products + first)[lane() / 8] = sum;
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

DEVICE void add_product(float2& sum, float factor, float2 x) { sum = {fmaf(factor, x.x, sum.x), fmaf(factor, x.y, sum.y)}; }
DEVICE float2& values_of(Token& token, const Place& place) {
  return reinterpret_cast<float2&>(token.value(place.first_value()));
}

struct alignas(2 * sizeof(Recorded)) UpdatePair { Recorded first, second; };

// Each token's updates replace its values. No sum takes in a later token, which may hold NaN.
DEVICE void run_blocks(const State& state, const Params& params, const Place& place, const Sequence& seq,
                       Shared& shared, const TokenTile& tile) {
  const int value = place.first_value(), own = lane() % kBlockTokens;
#pragma unroll 1
  for (int first = 0; first < tile.count; first += kBlockTokens) {
    const int column = min(first + lane() / 8, tile.count - 1), erases = lane() / 4 % 2 == 0;
    const FragC read = read_eight(state, [&](int quad) {
      Quad x = shared.tokens[column].vectors[erases].held(quad);
      if (kChannelGates && erases) x = x * shared.tokens[column].erase.held(quad);
      return kChannelDecay ? x * shared.relations[column].kept.held(quad) : x;
    });

    const int t = min(first + own, tile.count - 1);
    Token& token = shared.tokens[t];
    const float kept = kChannelDecay ? 1.f : shared.relations[t].kept[0], strength = kChannelGates ? 1.f : token.strength;
    float2 residual = values_of(token, place), output = {kept * read.top.y, kept * read.bottom.y};
    if constexpr (kChannelGates) residual = {residual.x * token.write[value], residual.y * token.write[value + 1]};
    add_product(residual, -kept, {read.top.x, read.bottom.x});
#pragma unroll kBlockTokens
    for (int earlier = 0; earlier < first; ++earlier) {
      const float2 products = shared.relations[earlier].products[t], updates = values_of(shared.tokens[earlier], place);
      add_product(residual, -products.x, updates), add_product(output, products.y, updates);
    }
#pragma unroll
    for (int i = 0; i < kBlockTokens; ++i) {
      const float2 products = shared.relations[min(first + i, t)].products[t];
      const float2 updates = {shfl(strength * residual.x, lane() - own + i), shfl(strength * residual.y, lane() - own + i)};
      if (own > i) add_product(residual, -products.x, updates);
      if (own >= i) add_product(output, products.y, updates);
    }

    __syncwarp();  // lanes past the tile's end have read its last values
    if (first + own < tile.count) {
      const float2 updates = values_of(token, place) = {strength * residual.x, strength * residual.y};
      write_output(params, place, shared, tile.at(t), t, value, seq.is_muted() ? 0.f : output.x);
      write_output(params, place, shared, tile.at(t), t, value + 1, seq.is_muted() ? 0.f : output.y);
      if (seq.first_record >= 0)
        *reinterpret_cast<UpdatePair*>(recorded_updates(params, place, seq.ring, seq.first_record + tile.step(t)) + value) = {
            from_float<Recorded>(updates.x), from_float<Recorded>(updates.y)};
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
