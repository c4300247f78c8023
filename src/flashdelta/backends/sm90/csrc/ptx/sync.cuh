// Shared memory, its barriers, and the registers of a warp role.
#pragma once

// When registers are short, the assembler rereads the thread index inside hot loops, which is slow. A kernel that
// defines PINNED_LANE takes it through a shuffle, which is never repeated.
DEVICE int lane() {
  int index = threadIdx.x % 32;
#ifdef PINNED_LANE
  asm("shfl.sync.idx.b32 %0, %0, %0, 31, 0xffffffff;" : "+r"(index));
  __builtin_assume(index >= 0 && index < 32);
#endif
  return index;
}

template <class T> DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

template <class T> DEVICE T& static_shared_memory() {
  __shared__ T memory;
  return memory;
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

DEVICE void initialize(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

DEVICE void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// The phase then also waits for this many bytes of bulk copies.
DEVICE void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. A new barrier counts as having just ended an odd one.
DEVICE void wait(Barrier& barrier, int parity) {
  asm volatile(
      "{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry;}"
      ::"r"(shared_address(&barrier)), "r"(parity) : "memory");
}

// Orders this thread's shared-memory writes before later accesses by wgmma or TMA.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A kernel is launched while the one before it runs, and may touch device memory only after this.
DEVICE void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

// True in one lane of a converged warp. Unlike a test of the lane index, it lets the compiler use uniform registers.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int kCount> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
