// Each building block of the fused kernel on its own. It takes the fused kernel's parameters, loads one chunk of KDA
// inputs, and writes what each block makes of it as a 64x128 matrix in `target`.
#include "prefill/inverse.cuh"

enum Result { kLoaded, kTransposed, kByRows, kByColumns, kProducts, kMixed };

DEVICE void write(const Params& params, Result result, int row, int column, float2 block) {
  *reinterpret_cast<float2*>(params.target + (64 * result + row + lane_row()) * kDim + column + lane_column()) = block;
}

template <int kCount> DEVICE void write(const Params& params, Result result, int row, const Stacked (&sums)[kCount]) {
#pragma unroll
  for (int b = 0; b < kCount; ++b)
    write(params, result, row, 8 * b, sums[b].top), write(params, result, row + 8, 8 * b, sums[b].bottom);
}

template <class Tile> DEVICE void load(Shared& shared, const TensorMap& map, int token) {
  for (int channel = 0; channel < kDim; channel += Tile::kBoxChannels)
    load_box(Tile::at(shared.tiles[1], 0, channel), map, token, 0, channel, shared.loaded[0]);
}

extern "C" __global__ void __launch_bounds__(512, 1)
    fused_primitives(const __grid_constant__ Maps maps, const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  Tiles& tiles = shared.tiles[1];
  const int warp = from_lane(threadIdx.x / 32, 0), row = 16 * warp;
  if (threadIdx.x == 0) initialize(shared.loaded[0], 1), initialize(shared.prepared[0], 32), fence_async_proxy();
  Mixer& mixer = shared.records[1].mixer;
  if (threadIdx.x < sizeof(Mixer) / sizeof(uint4)) reinterpret_cast<uint4*>(&mixer)[threadIdx.x] = {};
  __syncthreads();
  follow_previous_kernel();
  if (threadIdx.x == 511) {
    arrive_expecting(shared.loaded[0], sizeof(Tiles));
    load<KeyTile>(shared, maps.k, 3), load<QueryTile>(shared, maps.q, 3), load<GateTile>(shared, maps.g, 3);
    load<ValueTile>(shared, maps.v, 8);  // runs past the tensor's end
  }
  if (warp >= 4) return;
  wait(shared.loaded[0], 0);

  // Warp w's left operand is channels 16w to 16w + 15 of the values.
  const Packed left = load_blocks(ValueTile::row(tiles, row));
  const Floats plain = ValueTile::load<false>(tiles, 64 + row), transposed = GateTile::load<true>(tiles, 64 + row);
  for (int b = 0; b < 4; ++b) {
    write(params, kLoaded, b % 2 * 8, row + b / 2 * 8, plain.block[b]);
    write(params, kTransposed, row + b / 2 * 8, b % 2 * 8, transposed.block[b]);
  }

  Stacked by_rows[4], by_columns[16] = {};
  const Operand keys = describe_tile(KeyTile::at(tiles, 0, 0), sizeof(Tiles) / 2);
  pin(by_columns);
  begin_products();
  multiply_by_rows(by_rows, left, keys + (sizeof(Tiles) / 2 + 32), false);
  multiply_by_columns(by_columns, left, keys);
  commit_products();
  await_products(by_rows), await_products(by_columns);
  write(params, kByRows, row, by_rows), write(params, kByColumns, row, by_columns);

  if (warp == 0) {
    const Packed k = load_blocks(KeyTile::row(tiles, 0)), q = load_blocks(QueryTile::row(tiles, 0));
    Triangles given;
    for_each_block([&](int i, int j) {
      const Stacked first = mma_blocks(k.block[i], q.block[i], k.block[j], {});
      const Stacked sum = mma_blocks(k.block[i + 2], q.block[i + 2], k.block[j + 2], first);
      write(params, kProducts, 8 * i, 8 * j, sum.bottom);
      given.block[i][j] = {sum.top * -1.f,
                           masked(sum.bottom, [&](int below, int across) { return j < i || across <= below; })};
    });
    divide(given, mixer);
    fence_async_proxy();
    arrive(shared.prepared[0]);
  }
  wait(shared.prepared[0], 0);

  Stacked mixed[2 * kBlocks], residual[kBlocks];
  for (int b = 0; b < kBlocks; ++b)
    residual[b] = {unpack<Input>(left.block[2 * b]), unpack<Input>(left.block[2 * b + 1])};
  pin(residual);
  begin_products();
#pragma unroll
  for (int b = 0; b < kBlocks; ++b)
    multiply_tf32(mixed, residual[b], describe_blocks(mixer.blocks[Mixer::column(b)]), b > 0);
  commit_products();
  await_products(mixed);
  write(params, kMixed, row, mixed);
}
