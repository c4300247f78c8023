// Runs the fused kernel's blocks one after another, each as a set of fibers.
#include KERNEL_SOURCE

static Maps maps;
static Params params;
static bool finished[emulator::kThreads];

// Returns false on a deadlock.
extern "C" bool launch(const char* map_bytes, const char* param_bytes, int blocks) {
  using emulator::fibers, emulator::scheduler, emulator::kThreads;
  static char stacks[kThreads][64 * 1024];
  std::memcpy(&maps, map_bytes, sizeof maps);
  std::memcpy(&params, param_bytes, sizeof params);
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    std::memset(emulator::shared, 0xff, sizeof emulator::shared);  // NaN, so that a read of unwritten memory shows
    for (int thread = 0; thread < kThreads; ++thread) {
      finished[thread] = false;
      getcontext(&fibers[thread]);
      fibers[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
      fibers[thread].uc_link = &scheduler;
      makecontext(&fibers[thread], [] { fused_prefill(maps, params), finished[threadIdx.x] = true, ++emulator::progress; }, 0);
    }
    while (std::count(finished, finished + kThreads, false)) {
      const long before = emulator::progress;
      // Each warp runs until it is stuck, which takes the roles as far apart as their barriers allow.
      for (int warp = 0; warp < kThreads / 32; ++warp) {
        for (long seen = -1; seen != emulator::progress;) {
          seen = emulator::progress;
          for (threadIdx.x = 32 * warp; threadIdx.x < 32u * (warp + 1); ++threadIdx.x)
            if (!finished[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
        }
      }
      if (emulator::progress == before) return false;
    }
  }
  return true;
}
