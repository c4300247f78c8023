// Bulk copies by the tensor memory accelerator.
#pragma once

// Copies the box of a [token, head, channel] tensor that starts at these coordinates. Past its end come zeros.
DEVICE void load_box(void* box, const TensorMap& map, int token, int head, int channel, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
      ::"r"(shared_address(box)), "l"(&map), "r"(channel), "r"(head), "r"(token), "r"(shared_address(&landed))
      : "memory");
}

DEVICE void store_box(const void* box, const TensorMap& map, int token, int head, int channel) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"
               ::"r"(shared_address(box)), "l"(&map), "r"(channel), "r"(head), "r"(token) : "memory");
}

// Waits until this thread's stores have read their boxes.
DEVICE void await_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

DEVICE void prefetch_to_l2(const void* aligned, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(aligned), "r"(bytes));
}
