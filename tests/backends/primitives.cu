// Each building block of the fused kernel on its own. It takes the fused kernel's parameters, loads one chunk of KDA
// inputs, and writes what each block makes of it as a 64x128 matrix in `target`.
#include "prefill/inverse.cuh"

enum Result { kLoaded, kTransposed, kByRows, kByColumns, kProducts, kMixed };

DEVICE void write(const Params& params, Result result, int row, int column, float2 block) {
  *reinterpret_cast<float2*>(params.target + (64 * result + row + lane_row()) * kKeyDim + column + lane_column()) =
      block;
}

template <int kCount> DEVICE void write(const Params& params, Result result, int row, const FragC (&sums)[kCount]) {
#pragma unroll
  for (int b = 0; b < kCount; ++b)
    write(params, result, row, 8 * b, sums[b].top), write(params, result, row + 8, 8 * b, sums[b].bottom);
}

template <class Tile, class Tiles> DEVICE void load(Shared& shared, Tiles& tiles, const TensorMap& map, int token) {
  for (int channel = 0; channel < Tile::kChannels; channel += Tile::kBoxChannels)
    cp_async_bulk_tensor_load(Tile::at(tiles, 0, channel), map, token, 0, channel, shared.loaded[0]);
}

extern "C" __global__ void __launch_bounds__(512, 1)
    fused_primitives(const __grid_constant__ Params params, const __grid_constant__ Maps maps) {
  Shared& shared = shared_memory<Shared>();
  KeyTiles& tiles = shared.keys[1];
  ValueTiles& values = shared.values[1];
  const int warp = shfl(threadIdx.x / 32, 0), row = 16 * warp;
  if (threadIdx.x == 0) mbarrier_init(shared.loaded[0], 1), mbarrier_init(shared.prepared[0], 32), fence_proxy_async();
  Mixer& mixer = shared.infos[1].mixer;
  if (threadIdx.x < sizeof(Mixer) / sizeof(uint4)) reinterpret_cast<uint4*>(&mixer)[threadIdx.x] = {};
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (threadIdx.x == 511) {
    mbarrier_arrive_expect_tx(shared.loaded[0], sizeof(KeyTiles) + sizeof(ValueTiles));
    load<KeyTile>(shared, tiles, maps.k, 3), load<QueryTile>(shared, tiles, maps.q, 3),
        load<GateTile>(shared, tiles, maps.g, 3);
    load<ValueTile>(shared, values, maps.v, 8);  // runs past the tensor's end
  }
  if (warp >= 4) return;
  mbarrier_wait(shared.loaded[0], 0);

  // Warp w's left operand is channels 16w to 16w + 15 of the values.
  const auto value_row = LaneRow<ValueTiles>::first();
  const auto key_row = LaneRow<KeyTiles>::first();
  const FragA left = ldmatrix(ValueTile::row(values, value_row.from(row)));
  const FloatFragA plain = ValueTile::load<false>(values, value_row.from(64 + row));
  const FloatFragA transposed = GateTile::load<true>(tiles, key_row.from(64 + row));
  for (int b = 0; b < 4; ++b) {
    write(params, kLoaded, b % 2 * 8, row + b / 2 * 8, plain.block[b]);
    write(params, kTransposed, row + b / 2 * 8, b % 2 * 8, transposed.block[b]);
  }

  FragC by_rows[4], by_columns[16] = {};
  const MatrixDescriptor keys = swizzled_descriptor(KeyTile::at(tiles, 0, 0), sizeof(KeyTiles) / 2);
  fence_registers(by_columns);
  wgmma_fence();
  wgmma_bf16(by_rows, left, keys + (sizeof(KeyTiles) / 2 + 32), false);
  wgmma_bf16_transposed(by_columns, left, keys);
  wgmma_commit_group();
  wgmma_wait_group(by_rows), wgmma_wait_group(by_columns);
  write(params, kByRows, row, by_rows), write(params, kByColumns, row, by_columns);

  if (warp == 0) {
    const FragA k = ldmatrix(KeyTile::row(tiles, key_row)), q = ldmatrix(QueryTile::row(tiles, key_row));
    Triangles given;
    for_each_block([&](int i, int j) {
      const FragC first = mma_m16n8k8_bf16(k.block[i], q.block[i], k.block[j], {});
      const FragC sum = mma_m16n8k8_bf16(k.block[i + 2], q.block[i + 2], k.block[j + 2], first);
      write(params, kProducts, 8 * i, 8 * j, sum.bottom);
      given.block[i][j] = {sum.top * -1.f,
                           masked(sum.bottom, [&](int below, int across) { return j < i || across <= below; })};
    });
    solve(given, mixer);
    fence_proxy_async();
    mbarrier_arrive(shared.prepared[0]);
  }
  mbarrier_wait(shared.prepared[0], 0);

  FragC mixed[2 * kBlocks], residual[kBlocks];
  for (int b = 0; b < kBlocks; ++b)
    residual[b] = {unpack<Input>(left.block[2 * b]), unpack<Input>(left.block[2 * b + 1])};
  fence_registers(residual);
  wgmma_fence();
#pragma unroll
  for (int b = 0; b < kBlocks; ++b)
    wgmma_tf32(mixed, residual[b], unswizzled_descriptor(mixer.blocks[Mixer::column(b)]), b > 0);
  wgmma_commit_group();
  wgmma_wait_group(mixed);
  write(params, kMixed, row, mixed);
}
