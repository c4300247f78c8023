// Barriers and distributed shared memory between the CTAs of a cluster.
#pragma once

DEVICE u32 cluster_ctarank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Makes newly initialised barriers usable by other CTAs, from the next cluster barrier on.
DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Waits for every thread of the cluster. It publishes no writes, so it does not wait for stores in flight.
DEVICE void barrier_cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Writes to `to` in another CTA's shared memory, and counts the bytes on that CTA's barrier.
DEVICE void st_async(float& to, float value, MBarrier& landed, int rank) {
  asm volatile(
      "{.reg .u32 to, barrier; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %1, [barrier];}"
      :
      : "r"(cvta_to_shared(&to)), "f"(value), "r"(cvta_to_shared(&landed)), "r"(rank));
}
