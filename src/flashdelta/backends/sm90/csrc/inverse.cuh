// The inverse of a unit lower-triangular 16x16 matrix, inside one warp.
//
// Inverses of diagonal blocks are merged as [A 0; B D]^-1 = [A^-1 0; -D^-1 B A^-1  D^-1]. A product of matrix powers
// takes as many steps, but its terms cancel catastrophically on repeated keys.
#pragma once

#include "stage.cuh"

// sum + a b^T for single blocks.
DEVICE float2 times_transposed(float2 a, float2 b, float2 sum = {}) { return mma_tf32({a, {}}, b, {sum, {}}).top; }

// Products transpose their right operand, so an inverse is kept both ways.
struct BlockInverse { float2 plain, transposed; };

// (I - n)^-1 for the strictly lower part of one block.
DEVICE BlockInverse invert_block(float2 n) {
  const auto coupling = [&](int size) { return masked(n, [=](int i, int j) { return j < i && (i ^ j) / size == 1; }); };
  const float2 identity = tabulate([](int i, int j) { return float(i == j); });
  BlockInverse inverse = {identity - -coupling(1), times_transposed(identity, coupling(1), identity)};
#pragma unroll
  for (int size = 2; size < 8; size *= 2) {
    const float2 step = times_transposed(inverse.transposed, coupling(size));
    inverse = {times_transposed(inverse.plain, step, inverse.plain), times_transposed(step, inverse.plain, inverse.transposed)};
  }
  return inverse;
}

// (I - n)^-1 - I for the strictly lower part of n.
DEVICE Triangle invert(const Triangle& n) {
  const BlockInverse top = invert_block(n.top), bottom = invert_block(n.bottom);
  const auto below = [](int i, int j) { return j < i; };
  return {masked(top.plain, below), times_transposed(bottom.plain, times_transposed(top.transposed, n.corner)), masked(bottom.plain, below)};
}
