// GDN's decay. The raw q and k stay the operands of every product, and decay is applied afterwards in fp32.
#pragma once

#include "gates.cuh"
#include "products.cuh"

class ScalarDecay {
 public:
  DEVICE ScalarDecay(const Params& params, float*) : params_(params) {}

  DEVICE Decayed operator()(Tiles& tiles, Record& record, const Job& job) {
    // These loads are first so that the products hide their latency.
    Gate raw[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      raw[half] = params_.g[params_.g_strides(job.token + min(8 * half + lane_row(), job.remaining - 1), job.head)];
    const DecayGate gate(params_, job.head, 1.f);
    const float bias = gate.bias(params_, job.head);

    Products products = {};
    Squares queries = {};
#pragma unroll
    for (int channel = 0; channel < kDim; channel += 16) {
      const Packed k = load_as_bf16(KeyTile::row(tiles, channel)), q = load_as_bf16(QueryTile::row(tiles, channel));
      products.add_diagonal(k, q, k);
      products.add_corner(k, q, k);
      queries.add<bf16>(q);
    }
    Decayed result = {products, {diagonal(products.top.top), diagonal(products.bottom.top)}, {queries.of_row(0), queries.of_row(1)}};

    float sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool is_token = 8 * half + lane_row() < job.remaining;
      sums[half] = running_sum(is_token ? maximum(gate(to_float(raw[half]), bias), kFloor) : 0.f);
    }
    sums[1] += from_lane(sums[0], 31);
    const float total = from_lane(sums[1], 31);
    const float2 columns[2] = {as_columns(sums[0]), as_columns(sums[1])};
    const auto decay = [&](Stacked& block, int row_half, int column_half) {
      block = scale_columns(block, fast_exp2(float2{sums[row_half], sums[row_half]} - columns[column_half]));
    };
    decay(result.products.top, 0, 0);
    decay(result.products.corner, 1, 0);
    decay(result.products.bottom, 1, 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      result.from_start[half] = fast_exp2(sums[half]);
      result.to_end[half] = fast_exp2(total - sums[half]);
    }
    if (lane() == 0) record.decay[0][0] = fast_exp2(total);
    return result;
  }

 private:
  // 2^-160 is zero in fp32, so this changes no decay, and it stops a reset from swamping the running sum.
  static constexpr float kFloor = -160.f;

  // fp16 is rewritten as bf16, because the state that it will multiply can exceed fp16's range.
  static DEVICE Packed load_as_bf16(char* row) {
    Packed x = load_blocks(row);
    if constexpr (kSame<Input, f16>) {
#pragma unroll
      for (u32& block : x.block) block = pack<bf16>(unpack<f16>(block));
      store_blocks(row, x);
    }
    return x;
  }

  static DEVICE float running_sum(float by_row) {
#pragma unroll
    for (int rows = 1; rows < 8; rows *= 2) {
      const float earlier = from_lane(by_row, lane() - 4 * rows);
      if (lane_row() >= rows) by_row += earlier;
    }
    return by_row;
  }

  const Params& params_;
};
