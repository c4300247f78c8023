// The Hopper prefill. Its kernels share their parameters, and run in this order:
//
//   prefill_schedule   checks the sequences, and without a convolution sorts them and splits long ones
//   prefill_convolve   with a convolution: that of q and k and the histories, beside the sort and the split
//   fused_prefill      the recurrence, with the convolution of v and the gated norm
//   prefill_chain      where a sequence may have been split: the state at each cut, and then `fused_prefill` again
//
// `fused_prefill` has one persistent CTA on each SM, with these warp roles around rings of chunks.
//
//   warp 15      loader    TMA: tiles in; output out              waits `released`, signals `loaded` and `landed`
//   warps 8-14   prepare   gates, norms, products, inverse        waits `loaded`, signals `prepared`
//   warps 0-7    scan      state in wgmma accumulators, output    waits `prepared` and `landed`, signals `released`
//
// With a gated norm, some warps run that and do not prepare. The scan signals `scanned`, and they `released`.
#define PINNED_LANE
#include "prefill/chain.cuh"
#include "prefill/convolve.cuh"
#include "prefill/loader.cuh"
#include "prefill/norm.cuh"
#include "prefill/prepare.cuh"
#include "prefill/scan.cuh"
#include "prefill/schedule.cuh"

constexpr int kThreads = THREADS;
// Longer chunks cost the scan registers, as do the tests of a partial band. Per-channel decay costs the preparers some.
constexpr bool kScanIsCrowded = !kScanHasRegisters && kConv && kMayReflect && kKeyDim == 128 && kValueDim % kBandRows;
constexpr int kScanRegisters = kChunk == 32 || kScanIsCrowded                                     ? 168
                               : kScanHasRegisters || (kChannelGates && !kPreparersHaveRegisters) ? 152
                                                                                                  : 160;
constexpr int kPrepareRegisters = (2048 - kScanWarps * kScanRegisters) / (16 - kScanWarps) / 8 * 8;
static_assert(kScheduleWarps == SCHEDULE_WARPS && kConvolveWarps == CONVOLVE_WARPS && kMostWorkers == MOST_WORKERS);
static_assert(kThreads == 512, "the launch must have a warp for each role, and 128 registers a thread to trade");
static_assert(sizeof(Mixer) <= kThreads * sizeof(uint4), "each thread zeroes at most one vector of a mixer");

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    fused_prefill(const __grid_constant__ Params params, const __grid_constant__ Maps maps) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < kLoadedBarriers) mbarrier_init(shared.loaded[threadIdx.x], 1);
  if (threadIdx.x < kStages) {
    mbarrier_init(shared.prepared[threadIdx.x], 32);
    mbarrier_init(shared.scanned[threadIdx.x], 32 * kScanWarps);
    mbarrier_init(shared.released[threadIdx.x], 32 * (kNorm ? kNormWarps : kScanWarps));
    shared.infos[threadIdx.x].job = {kNoJob}, shared.infos[threadIdx.x].chunk = {};
  }
  if (threadIdx.x < kValueStages) mbarrier_init(shared.landed[threadIdx.x], 1);
  if (threadIdx.x < sizeof(Mixer) / sizeof(uint4)) {  // for the blocks above the diagonal, which nothing writes again
#pragma unroll
    for (ChunkInfo& info : shared.infos) reinterpret_cast<uint4*>(&info.mixer)[threadIdx.x] = {};
  }
  if (threadIdx.x == kThreads - 1) prefetch_maps(maps);
  fence_proxy_async();
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (blockIdx.x >= jobs_in(params) + params.queue->paddings) return;

  const int warp = shfl(threadIdx.x / 32, 0);  // the shuffle tells the compiler that it is uniform
  if (warp < kScanWarps) {
    setmaxnreg_inc<kScanRegisters>();
    Scan(params, shared, warp).run();
  } else {
    setmaxnreg_dec<kPrepareRegisters>();
    if (warp == kThreads / 32 - 1) {
      Loader(maps, params, shared).run();
    } else if (kNorm && warp >= kScanWarps + kPrepareWarps) {
      Norm(params, shared, warp - kScanWarps - kPrepareWarps).run();
    } else if constexpr (kChannelDecay) {
      prepare_chunks<ChannelDecay>(params, shared, warp - kScanWarps);
    } else {
      prepare_chunks<ScalarDecay>(params, shared, warp - kScanWarps);
    }
  }
}
