// Inverts a chunk's unit lower-triangular matrix (the UT transform) inside one warp, by substitution.
//
// A product of matrix powers would be shorter, but its terms cancel catastrophically on repeated keys.
#pragma once

#include "products.cuh"

// Tensor cores truncate to tf32. On repeated keys that bias would add up over the chunk, so operands are rounded.
DEVICE float2 rounded(float2 x) { return {cvt_tf32(x.x), cvt_tf32(x.y)}; }
DEVICE FragC rounded(const FragC& x) { return {rounded(x.top), rounded(x.bottom)}; }

// Lanes exchange a block through a part of the mixer that is not filled yet.
struct alignas(16) RowMajorBlock { float at[8][8]; };
DEVICE RowMajorBlock& borrow(Mixer& mixer, int row, int j) {
  return reinterpret_cast<RowMajorBlock&>(mixer.blocks[Mixer::column(j) + row]);
}
DEVICE float2& lane_pair(RowMajorBlock& block) { return reinterpret_cast<float2*>(&block)[lane()]; }

// The transposes of (I - n)^-1 for the strictly lower parts of the diagonal blocks. Each lane solves one column.
DEVICE void invert_diagonal(const Triangles& given, Mixer& mixer, float2 (&inverses)[kBlocks]) {
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) lane_pair(borrow(mixer, j, j)) = given.block[j][j].top;
  __syncwarp();
  const int block = lane_token() / 8, column = lane() % 8;
  const RowMajorBlock& n = borrow(mixer, block, block);
  float x[8];
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    x[row] = row == column;
#pragma unroll
    for (int k = 0; k < row; ++k) x[row] = fmaf(n.at[row][k], x[k], x[row]);
  }
  if (lane() < kChunk) {
#pragma unroll
    for (int row = 0; row < 8; ++row) borrow(mixer, Mixer::output_row(block), block).at[column][row] = x[row];
  }
  __syncwarp();
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) inverses[j] = rounded(lane_pair(borrow(mixer, Mixer::output_row(j), j)));
  __syncwarp();
}

// The top halves of `given` form a matrix n, and the bottom halves a matrix p. This fills the mixer with t and p t,
// where t = (I - n)^-1 for the strictly lower part of n. Both solve x (I - n) = y, so
//   x_ij = (y_ij + sum over k > j of x_ik n_kj) t_jj.
DEVICE void solve(const Triangles& given, Mixer& mixer) {
  float2 inverses[kBlocks];
  invert_diagonal(given, mixer, inverses);
  const float2 identity = tabulate([](int i, int j) { return float(i == j); });
  Triangles x;
#pragma unroll
  for (int j = kBlocks - 1; j >= 0; --j) {
    float2 couplings[kBlocks];  // the transposes of n_kj t_jj
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (i < j) continue;
      const FragC block = rounded(given.block[i][j]);
      if (i > j) couplings[i] = rounded(mma_m16n8k8_tf32({inverses[j], {}}, block.top).top);
      FragC sum = mma_m16n8k8_tf32({i == j ? identity : float2{}, block.bottom}, inverses[j]);
#pragma unroll
      for (int k = kBlocks - 1; k > 0; --k)
        if (j < k && k <= i) sum = mma_m16n8k8_tf32(x.block[i][k], couplings[k], sum);
      x.block[i][j] = rounded(sum);
      mixer.store(i, j, x.block[i][j].top);
      mixer.store(Mixer::output_row(i), j, x.block[i][j].bottom);
    }
  }
}
