// Which kernel runs a sequence, and where the tokens of the earlier ones end. `gpu/routes.py` has the same numbers.
#pragma once

#include "variant.cuh"

enum Route { kOwn, kDecodeRoute, kVerifyRoute };

struct alignas(16) Claim { int first, start, route; };

// The largest of the values of the threads before this one, and of `carried`. That then takes in every thread's. All
// 32 warps of a CTA call this, and the next call needs another `by_warp`.
DEVICE int running_max(int value, int& carried, int (&by_warp)[32], int warp) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value = max(value, shfl(value, max(lane() - distance, 0)));
  const int earlier_lanes = shfl(value, lane() - 1);
  if (lane() == 31) by_warp[warp] = value;
  __syncthreads();
  const int earlier_warps = max(carried, __reduce_max_sync(kFullMask, lane() < warp ? by_warp[lane()] : 0));
  carried = max(carried, __reduce_max_sync(kFullMask, by_warp[lane()]));
  return max(earlier_warps, lane() > 0 ? earlier_lanes : 0);
}
