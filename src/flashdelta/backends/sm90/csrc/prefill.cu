// The fused Hopper prefill: one persistent CTA on each SM, with three warp roles around a ring of chunks.
//
//   warp 15      loader    TMA: tiles in, output out              waits `released`, signals `loaded`
//   warps 8-14   prepare   gates, norms, products, inverse        waits `loaded`, signals `prepared`
//   warps 0-7    scan      state in wgmma accumulators, output    waits `prepared`, signals `released`
#define PINNED_LANE
#include "prefill/loader.cuh"
#include "prefill/prepare.cuh"
#include "prefill/scan.cuh"

constexpr int kThreads = 32 * (kScanWarps + kPrepareWarps + 1);
// Longer chunks cost the scan registers, and converting fp16 tiles costs the preparers some.
constexpr int kScanRegisters = kChunk == 32 ? 168 : kChannelDecay && kSame<Input, f16> ? 152 : 160;
constexpr int kPrepareRegisters = 256 - kScanRegisters;
static_assert(kThreads == THREADS, "the launch must have a warp for each role");
static_assert(kThreads == 512 && kScanWarps == 8, "setmaxnreg moves registers between two equal halves of the CTA");
static_assert(sizeof(Mixer) <= kThreads * sizeof(uint4), "each thread zeroes at most one vector of a mixer");

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    fused_prefill(const __grid_constant__ Maps maps, const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < kLoadedBarriers) mbarrier_init(shared.loaded[threadIdx.x], 1);
  if (threadIdx.x < kStages) {
    mbarrier_init(shared.prepared[threadIdx.x], 32);
    mbarrier_init(shared.released[threadIdx.x], 32 * kScanWarps);
    shared.infos[threadIdx.x].job = {kEmpty};
  }
  if (threadIdx.x < sizeof(Mixer) / sizeof(uint4)) {  // for the blocks above the diagonal, which nothing writes again
#pragma unroll
    for (ChunkInfo& info : shared.infos) reinterpret_cast<uint4*>(&info.mixer)[threadIdx.x] = {};
  }
  fence_proxy_async();
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  const int warp = shfl(threadIdx.x / 32, 0);  // the shuffle tells the compiler that it is uniform
  if (warp < kScanWarps) {
    setmaxnreg_inc<kScanRegisters>();
    scan_jobs(params, shared, warp);
  } else {
    setmaxnreg_dec<kPrepareRegisters>();
    if (warp == kScanWarps + kPrepareWarps) {
      if (elect_sync()) Loader(maps, params, shared).run();
    } else if constexpr (kChannelDecay) {
      prepare_chunks<ChannelDecay>(params, shared, warp - kScanWarps);
    } else {
      prepare_chunks<ScalarDecay>(params, shared, warp - kScanWarps);
    }
  }
}
