// The names by which the frozen kernels call the PTX wrappers. It serves both NVRTC and the tests' emulator.
#pragma once

#include <ptx.cuh>

using Packed = FragA;
using Floats = FloatFragA;
using Stacked = FragC;
using Barrier = MBarrier;
using Operand = MatrixDescriptor;

// Macros forward without adding a call, so the compiler sees the same code. They follow every system header.
#define arrive mbarrier_arrive
#define arrive_expecting mbarrier_arrive_expect_tx
#define await_copies cp_async_wait_all
#define await_products wgmma_wait_group
#define await_stores cp_async_bulk_commit_and_wait
#define begin_products wgmma_fence
#define commit_products wgmma_commit_group
#define copy_async cp_async
#define describe_blocks unswizzled_descriptor
#define describe_tile swizzled_descriptor
#define elect_one elect_sync
#define fast_exp2 ex2_approx
#define fast_reciprocal rcp_approx
#define fast_rsqrt rsqrt_approx
#define fence_async_proxy fence_proxy_async
#define follow_previous_kernel() griddepcontrol_wait(), griddepcontrol_launch_dependents()
#define grow_registers setmaxnreg_inc
#define initialize mbarrier_init
#define load_blocks ldmatrix
#define load_box cp_async_bulk_tensor_load
#define load_now ld_global
#define load_uncached ld_volatile
#define maximum max_nan
#define maximum_f16 max_nan_f16x2
#define meet_cluster barrier_cluster_sync
#define mma mma_m16n8k16
#define mma_blocks mma_m16n8k8_bf16
#define mma_tf32 mma_m16n8k8_tf32
#define multiply_bf16 mul_bf16x2
#define multiply_by_columns wgmma_bf16_transposed
#define multiply_by_rows wgmma_bf16
#define multiply_tf32 wgmma_tf32
#define pack_finite_f16 cvt_satfinite_f16x2
#define pin fence_registers
#define prefetch_to_l2 cp_async_bulk_prefetch_l2
#define publish_barriers fence_mbarrier_init
#define round_to_tf32 cvt_tf32
#define send st_async
#define shrink_registers setmaxnreg_dec
#define store_blocks stmatrix
#define store_box cp_async_bulk_tensor_store
#define wait mbarrier_wait
