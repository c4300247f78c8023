// Runs a kernel's clusters one after another in a scattered order, each as a set of fibers.
#include KERNEL_SOURCE

using emulator::fiber, emulator::fibers, emulator::kMostThreads, emulator::progress, emulator::scheduler;

static Params params;
static bool finished[kMostThreads];
#ifdef HAS_MAPS
static Maps maps;
#endif
static void* kernel;

// HAS_MAPS names the one kernel that takes them.
static void run_thread() {
  emulator::yield(fibers[fiber], scheduler);
#ifdef HAS_MAPS
  if (kernel == reinterpret_cast<void*>(HAS_MAPS)) HAS_MAPS(params, maps);
  else
#endif
    reinterpret_cast<void (*)(Params)>(kernel)(params);
  finished[fiber] = true, ++progress;
  emulator::resume(scheduler);
}

[[gnu::noinline]] static void start_fiber(ucontext_t& first) {
  if (!__builtin_setjmp(scheduler)) setcontext(&first);
}

// Returns false on a deadlock.
static bool run_cluster(unsigned first_block) {
  static char stacks[kMostThreads][64 * 1024];
  const int threads = emulator::cluster_size * blockDim.x;
  // NaN, so that a read of unwritten memory shows.
  std::memset(emulator::shared_by_rank, 0xff, emulator::cluster_size * sizeof emulator::shared_by_rank[0]);
  ucontext_t first;
  getcontext(&first);
  for (fiber = 0; fiber < threads; ++fiber) {
    finished[fiber] = false;
    first.uc_stack = {stacks[fiber], 0, sizeof stacks[fiber]};
    makecontext(&first, run_thread, 0);
    start_fiber(first);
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
          if (!finished[fiber]) emulator::yield(scheduler, fibers[fiber]);
        }
      }
    }
    if (progress == before) return false;
  }
  return true;
}

extern "C" int params_size() { return sizeof params; }

extern "C" bool launch(void* function, const char* map_bytes, const char* param_bytes, int ctas, int threads,
                       int cluster) {
#ifdef HAS_MAPS
  std::memcpy(&maps, map_bytes, sizeof maps);
#endif
  std::memcpy(&params, param_bytes, sizeof params);
  kernel = function, gridDim = {unsigned(ctas), 1, 1}, blockDim.x = threads, emulator::cluster_size = cluster;
  constexpr long kPrime = 1000003;
  for (int turn = 0, clusters = ctas / cluster; turn < clusters; ++turn)
    if (!run_cluster((turn + 1) * kPrime % clusters * cluster)) return false;
  return true;
}
