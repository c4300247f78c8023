// Runs a kernel's clusters one after another, each as a set of fibers.
#include KERNEL_SOURCE

using emulator::fiber, emulator::fibers, emulator::kMostThreads, emulator::progress, emulator::scheduler;

static Params params;
static bool finished[kMostThreads];
#ifdef HAS_MAPS
static Maps maps;
static void run_thread() { KERNEL(maps, params), finished[fiber] = true, ++progress; }
#else
static void run_thread() { KERNEL(params), finished[fiber] = true, ++progress; }
#endif

// Returns false on a deadlock.
static bool run_cluster(unsigned first_block) {
  static char stacks[kMostThreads][64 * 1024];
  const int threads = emulator::cluster_size * blockDim.x;
  // NaN, so that a read of unwritten memory shows.
  std::memset(emulator::shared_by_rank, 0xff, emulator::cluster_size * sizeof emulator::shared_by_rank[0]);
  for (int thread = 0; thread < threads; ++thread) {
    finished[thread] = false;
    getcontext(&fibers[thread]);
    fibers[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
    fibers[thread].uc_link = &scheduler;
    makecontext(&fibers[thread], run_thread, 0);
  }
  while (std::count(finished, finished + threads, false)) {
    const long before = progress;
    // Each warp runs until it is stuck, which takes warps and CTAs as far apart as their barriers allow.
    for (int first = 0; first < threads; first += 32) {
      blockIdx.x = first_block + first / blockDim.x, emulator::shared = emulator::shared_by_rank[first / blockDim.x];
      for (long seen = -1; seen != progress;) {
        seen = progress;
        for (fiber = first; fiber < first + 32; ++fiber) {
          threadIdx.x = fiber % blockDim.x;
          if (!finished[fiber]) swapcontext(&scheduler, &fibers[fiber]);
        }
      }
    }
    if (progress == before) return false;
  }
  return true;
}

extern "C" int params_size() { return sizeof params; }

extern "C" bool launch(const char* map_bytes, const char* param_bytes, int x, int y, int z, int threads, int cluster) {
#ifdef HAS_MAPS
  std::memcpy(&maps, map_bytes, sizeof maps);
#endif
  std::memcpy(&params, param_bytes, sizeof params);
  gridDim = {unsigned(x), unsigned(y), unsigned(z)}, blockDim.x = threads, emulator::cluster_size = cluster;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (unsigned block = 0; block < gridDim.x; block += cluster)
        if (!run_cluster(block)) return false;
  return true;
}
