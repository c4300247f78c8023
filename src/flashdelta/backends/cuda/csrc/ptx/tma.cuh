// Bulk copies by the tensor memory accelerator.
#pragma once

// Copies the box of a [token, head, channel] tensor that starts at these coordinates. Past its end come zeros.
DEVICE void cp_async_bulk_tensor_load(void* box, const TensorMap& map, int token, int head, int channel,
                                      MBarrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(cvta_to_shared(box)), "l"(&map), "r"(channel), "r"(head), "r"(token), "r"(cvta_to_shared(&landed))
      : "memory");
}

DEVICE void cp_async_bulk_tensor_store(const void* box, const TensorMap& map, int token, int head, int channel) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"
               :
               : "r"(cvta_to_shared(box)), "l"(&map), "r"(channel), "r"(head), "r"(token)
               : "memory");
}

DEVICE void cp_async_bulk(void* to, const void* from, int bytes, MBarrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(cvta_to_shared(to)), "l"(from), "r"(bytes), "r"(cvta_to_shared(&landed))
               : "memory");
}

// Waits until this thread's stores have read their boxes.
DEVICE void cp_async_bulk_commit_and_wait() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

DEVICE void prefetch_tensormap(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void cp_async_bulk_prefetch_l2(const void* aligned, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(aligned), "r"(bytes));
}
