// The products of a chunk's tokens with each other, summed over channels by one warp.
#pragma once

#include "stage.cuh"

// Eight tokens' erasers over the same tokens' queries, as one left operand. `half` picks the tokens.
DEVICE Packed erasers_over_queries(const Packed& erasers, const Packed& queries, int half) {
  return {erasers.block[half], queries.block[half], erasers.block[half + 2], queries.block[half + 2]};
}

// The three blocks on and below the diagonal. In each, `top` is erasers times keys and `bottom` queries times keys.
struct Products {
  Stacked top, corner, bottom;

  DEVICE void add_diagonal(const Packed& erasers, const Packed& queries, const Packed& keys) {
    top = mma<bf16>(erasers_over_queries(erasers, queries, 0), keys.block[0], keys.block[2], top);
    bottom = mma<bf16>(erasers_over_queries(erasers, queries, 1), keys.block[1], keys.block[3], bottom);
  }

  DEVICE void add_corner(const Packed& erasers, const Packed& queries, const Packed& keys) {
    corner = mma<bf16>(erasers_over_queries(erasers, queries, 1), keys.block[0], keys.block[2], corner);
  }
};

// Each token's sum of squares, as the diagonal of x x^T.
struct Squares {
  Stacked halves[2];

  template <class T> DEVICE void add(const Packed& x) {
    halves[0] = mma<T>(x, x.block[0], x.block[2], halves[0]);
    halves[1] = mma<T>(x, x.block[1], x.block[3], halves[1]);
  }

  DEVICE float of_row(int half) const { return diagonal(half ? halves[1].bottom : halves[0].top); }
};

// What is known of a chunk before its norms and write strengths are applied. Arrays are indexed by the half of the
// chunk, and hold the value for this lane's row.
struct Decayed {
  Products products;
  float key_squares[2], query_squares[2];
  float from_start[2] = {1.f, 1.f}, to_end[2] = {1.f, 1.f};  // decay that the tiles do not carry
};
