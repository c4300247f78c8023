// Runs a tile of drafts without changing the state. It is the chunked form of docs/design.md, solved by substitution.
//
// The state is read by the erasers and queries of four tokens at once. A lane then has one of those for four
// values, and adds what the earlier tokens of the tile wrote.
#pragma once

#include "recurrence.cuh"
#include "tensor.cuh"

constexpr int kBlockTokens = 4;
// One pass over the state serves two blocks for little more than one. A decay by channel takes the registers for that.
constexpr bool kReadsTwoBlocks = !kShortRows && !kChannelDecay;

// A lane's token of a block, and whether it has that token's eraser or its query.
DEVICE int own_token() { return lane() / 8; }
DEVICE int has_eraser() { return lane() / 4 % 2; }

// The products between tokens need no state, so they are made while it is on its way. A warp takes a key.
DEVICE void relate_tokens(const Place& place, Shared& shared, const TokenTile& tile) {
#pragma unroll 1
  for (int own = place.warp; own < tile.count; own += kWarps) {
    Channels key = shared.tokens[own].key().own();
#pragma unroll 1
    for (int first = own; first < tile.count; first += kBlockTokens) {
      float sums[2 * kBlockTokens];
#pragma unroll
      for (int i = 0; i < kBlockTokens; ++i) {
        Token& token = shared.tokens[min(first + i, tile.count - 1)];
        if (first + i > own) key = key * token.factors();
        sums[2 * i + 1] = key.dot(kChannelGates ? token.key().own() * token.erase.own() : token.key().own());
        sums[2 * i] = key.dot(token.query().own());
      }
      const float sum = sum_across<32>(sums);
      const int t = first + own_token();
      if (lane() % 4 == 0 && t < tile.count) shared.relations[own].products[t][has_eraser()] = sum;
    }
  }
  if (place.warp != kWarps - 2) return;
  Channels kept = Channels::of([](int) { return 1.f; });
#pragma unroll
  for (int t = 0; t < kTileTokens; ++t) {
    kept = kept * shared.tokens[min(t, max(tile.count, 1) - 1)].factors();
    if (kChannelDecay) shared.relations[t].kept.own() = kept;
    else if (lane() == 0) shared.relations[t].kept[0] = kept.at[0];
  }
}

DEVICE Quad plus_product(const Quad& sum, float factor, const Quad& x) {
  return Quad::of([&](int i) { return fmaf(factor, x.at[i], sum.at[i]); });
}

// Takes what the state gave a block. Each token's updates replace its values. No sum takes in a later token, which may
// hold NaN.
DEVICE void solve_block(Quad read, const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                        const TokenTile& tile, int first) {
  const int own = own_token(), erases = has_eraser(), cell = place.first_value() / 16 * 4 + lane() % 4;
  const int t = min(first + own, tile.count - 1);
  Token& token = shared.tokens[t];
  if (!kChannelDecay) read = read * shared.relations[t].kept[0];
#pragma unroll kBlockTokens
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

DEVICE void run_blocks(const State& state, const Params& params, const Place& place, const Sequence& seq,
                       Shared& shared, const TokenTile& tile) {
#pragma unroll 1
  for (int first = 0; first < tile.count; first += (1 + kReadsTwoBlocks) * kBlockTokens) {
    const auto vector = [&](int block, int quad) {
      const int t = min(first + block * kBlockTokens + own_token(), tile.count - 1);
      Quad x = shared.tokens[t].vectors[has_eraser()].held(quad);
      if (kChannelGates && has_eraser()) x = x * shared.tokens[t].erase.held(quad);
      return kChannelDecay ? x * shared.relations[t].kept.held(quad) : x;
    };
    const bool has_two = kReadsTwoBlocks && first + kBlockTokens < tile.count;
    const Reads reads = has_two ? read_sets<2>(state, vector) : read_sets<1>(state, vector);
    solve_block(reads.first, params, place, seq, shared, tile, first);
    if (has_two) solve_block(reads.second, params, place, seq, shared, tile, first + kBlockTokens);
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
