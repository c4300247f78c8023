// Shared memory, its barriers, and the registers of a warp role.
#pragma once

// When registers are short, the assembler rereads the thread index inside hot loops, which is slow. A kernel that
// defines PINNED_LANE takes it through a shuffle, which is never repeated. It names only the active lanes, as any
// code may ask.
DEVICE int lane() {
  int index = threadIdx.x % 32;
#ifdef PINNED_LANE
  asm("{.reg .b32 active; activemask.b32 active; shfl.sync.idx.b32 %0, %0, %0, 31, active;}" : "+r"(index));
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

DEVICE u32 cvta_to_shared(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

DEVICE void mbarrier_init(MBarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(cvta_to_shared(&barrier)), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(MBarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(cvta_to_shared(&barrier)) : "memory");
}

// The phase then also waits for this many bytes of bulk copies.
DEVICE void mbarrier_arrive_expect_tx(MBarrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(cvta_to_shared(&barrier)), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. A new barrier counts as having just ended an odd one.
DEVICE void mbarrier_wait(MBarrier& barrier, int parity) {
  asm volatile("{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry;}"
               :
               : "r"(cvta_to_shared(&barrier)), "r"(parity)
               : "memory");
}

// Orders this thread's shared-memory writes before later accesses by wgmma or TMA.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Publishes what the CTA wrote before its last barrier, and makes visible what the earlier callers' CTAs did.
DEVICE u64 atom_add_acq_rel(u64* word, u64 step) {
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %0;" : "+l"(step) : "l"(word) : "memory");
  return step;
}

// Programmatic dependent launch: a kernel starts while the previous one still runs. It must wait here before it relies
// on device memory, and it then lets the next kernel start.
DEVICE void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void griddepcontrol_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Ends the assembler's block, with a loop that does nothing and never repeats. In one long block it would start work
// early until the registers are full, and then spill.
DEVICE void scheduling_barrier() {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 2; again: @p pmevent 0; @p bra.uni again;}"
               :
               : "r"(gridDim.y)
               : "memory");
}

// True in one lane of a converged warp. Unlike a test of the lane index, it lets the compiler use uniform registers.
DEVICE bool elect_sync() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int kCount> DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount> DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
