// Stands in for the kernel's ptx.cuh, so that its CUDA source runs on a CPU.
//
// Each thread of a cluster is a fiber. Warp instructions meet at a rendezvous and follow the PTX manual's fragment
// layouts. Copies and wgmma complete at once, so this checks indexing, arithmetic and deadlock, but not fences.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>

struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

#include "types.cuh"

#define DEVICE inline
#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

using std::max, std::min;

struct Index { unsigned x, y, z; };
inline Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int kLargestCluster = 8, kMostThreads = 2048;
using Context = void* [5];
inline Context scheduler, fibers[kMostThreads];
inline int cluster_size, fiber;  // the running one, counted across the cluster
inline long progress;            // stops growing in a deadlock
alignas(1024) inline char shared_by_rank[kLargestCluster][227 * 1024];
inline char* shared;  // the running CTA's

// swapcontext would make a system call each time.
[[gnu::noinline]] inline void resume(Context& other) { __builtin_longjmp(other, 1); }
[[gnu::noinline]] inline void yield(Context& own, Context& other) {
  if (!__builtin_setjmp(own)) resume(other);
}

template <class F> void block_until(F ready) {
  while (!ready()) yield(fibers[fiber], scheduler);
  ++progress;
}

// Returns every lane's value. Two buffers suffice, as no lane gets more than one exchange ahead.
template <class T> const T* exchange(const T& value) {
  alignas(16) static char values[kMostThreads / 32][2][32 * 64];
  static long arrivals[kMostThreads / 32];
  static_assert(sizeof(T) <= 64);
  const int warp = fiber / 32;
  const long round = arrivals[warp]++ / 32;
  ++progress;
  T* all = reinterpret_cast<T*>(values[warp][round % 2]);
  all[threadIdx.x % 32] = value;
  block_until([&] { return arrivals[warp] >= 32 * (round + 1); });
  return all;
}

// A barrier for `count` threads that are all still running.
struct Meeting {
  long arrivals, round;

  void attend(int count) {
    const long mine = round;
    if (++arrivals == count) arrivals = 0, ++round;
    ++progress;
    block_until([&] { return round > mine; });
  }
};

inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

struct BarrierState {
  int bytes;
  unsigned expected : 10, pending : 10, parity : 1;
};
struct Tensor {
  char* base;
  i64 tokens, channels, token_stride, head_stride, itemsize, box_tokens;
};

inline void settle(MBarrier& barrier, int arrivals, int bytes) {
  auto& state = reinterpret_cast<BarrierState&>(barrier);
  state.pending -= arrivals, state.bytes += bytes;
  if (state.pending == 0 && state.bytes == 0) state.pending = state.expected, state.parity ^= 1;
}

}  // namespace emulator

inline int lane() { return threadIdx.x % 32; }
inline float __uint_as_float(u32 x) { return std::bit_cast<float>(x); }
inline u32 __float_as_uint(float x) { return std::bit_cast<u32>(x); }
template <class T> T atomicAdd(T* counter, T step) { return (*counter += step) - step; }
inline u64 atomicCAS(u64* word, u64 expected, u64 x) { return std::exchange(*word, *word == expected ? x : *word); }
inline int atomicMax(int* largest, int x) { return std::exchange(*largest, max(*largest, x)); }
inline void __syncwarp() { emulator::exchange(0); }
template <class T> T __shfl_sync(u32, T x, int source) { return emulator::exchange(x)[source & 31]; }
template <class T> T __shfl_xor_sync(u32, T x, int mask) { return emulator::exchange(x)[lane() ^ mask]; }

inline bool __all_sync(u32, bool x) {
  const bool* all = emulator::exchange(x);
  return std::count(all, all + 32, true) == 32;
}

inline int __reduce_max_sync(u32, int x) {
  const int* all = emulator::exchange(x);
  return *std::max_element(all, all + 32);
}

inline int __reduce_min_sync(u32, int x) {
  const int* all = emulator::exchange(x);
  return *std::min_element(all, all + 32);
}

inline u32 __ballot_sync(u32, bool x) {
  const bool* all = emulator::exchange(x);
  u32 lanes = 0;
  for (int i = 0; i < 32; ++i) lanes |= u32(all[i]) << i;
  return lanes;
}

inline u32 __reduce_add_sync(u32, u32 x) {
  const u32* all = emulator::exchange(x);
  return std::accumulate(all, all + 32, 0u);
}

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= u32((u64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return chosen;
}

inline u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
inline int __clz(u32 x) { return std::countl_zero(x); }
inline int __clzll(u64 x) { return std::countl_zero(x); }
inline int __ffsll(u64 x) { return x ? std::countr_zero(x) + 1 : 0; }

inline void __syncthreads() {
  static emulator::Meeting meetings[emulator::kLargestCluster];
  meetings[emulator::fiber / blockDim.x].attend(blockDim.x);
}

inline bool __syncthreads_or(bool x) {
  static bool votes[emulator::kMostThreads];
  const bool* own = votes + emulator::fiber / blockDim.x * blockDim.x;
  votes[emulator::fiber] = x;
  __syncthreads();
  const bool any = std::count(own, own + blockDim.x, true);
  __syncthreads();
  return any;
}

// numeric.cuh

template <class T> float widen(u16 x) {
  return kSame<T, bf16> ? __uint_as_float(u32(x) << 16) : float(std::bit_cast<_Float16>(x));
}

template <class T> u32 narrow(float x) {
  if (!kSame<T, bf16>) return std::bit_cast<u16>(_Float16(x));
  const u32 bits = __float_as_uint(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T> float2 unpack(u32 pair) { return {widen<T>(pair), widen<T>(pair >> 16)}; }
template <class T> u32 pack(float2 x) { return narrow<T>(x.x) | narrow<T>(x.y) << 16; }
inline float max_nan(float a, float b) { return std::isnan(a) || a > b ? a : b; }
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0.f : x; }
inline float ex2_approx(float x) { return flushed(std::exp2(x)); }
inline float tanh_approx(float x) { return std::tanh(x); }
inline float rcp_approx(float x) { return flushed(1 / x); }
inline float rsqrt_approx(float x) { return 1 / std::sqrt(x); }

inline u32 cvt_satfinite_f16x2(float2 x) {
  return pack<f16>({std::clamp(x.x, -65504.f, 65504.f), std::clamp(x.y, -65504.f, 65504.f)});
}

inline float truncate_to_tf32(float x) { return __uint_as_float(__float_as_uint(x) & ~0x1fff); }

inline float cvt_tf32(float x) {
  const u32 bits = __float_as_uint(x);
  return std::isnan(x) ? x : truncate_to_tf32(__uint_as_float(bits + 0xfff + (bits >> 13 & 1)));
}

inline u32 mul_bf16x2(u32 a, u32 b) {
  const float2 x = unpack<bf16>(a), y = unpack<bf16>(b);
  return pack<bf16>({x.x * y.x, x.y * y.y});
}

template <class T> u32 fma_x2(u32 a, u32 b, u32 c) {
  const float2 x = unpack<T>(a), y = unpack<T>(b), z = unpack<T>(c);
  return pack<T>({std::fma(x.x, y.x, z.x), std::fma(x.y, y.y, z.y)});
}

template <class T> u32 set_eq_x2(u32 a, u32 b) {
  const float2 x = unpack<T>(a), y = unpack<T>(b);
  return (x.x == y.x ? 0xffffu : 0) | (x.y == y.y ? 0xffff0000 : 0);
}

inline u32 max_nan_f16x2(u32 a, u32 b) {
  const float2 x = unpack<f16>(a), y = unpack<f16>(b);
  return pack<f16>({max_nan(x.x, y.x), max_nan(x.y, y.y)});
}

// sync.cuh

template <class T> T& shared_memory() { return *reinterpret_cast<T*>(emulator::shared); }
template <class T> T& static_shared_memory() { return shared_memory<T>(); }
inline u32 cvta_to_shared(const void* pointer) { return static_cast<const char*>(pointer) - emulator::shared; }
inline void mbarrier_arrive(MBarrier& barrier) { emulator::settle(barrier, 1, 0); }
inline void mbarrier_arrive_expect_tx(MBarrier& barrier, int bytes) { emulator::settle(barrier, 1, bytes); }
inline void fence_proxy_async() {}
inline u64 atom_add_acq_rel(u64* word, u64 step) { return atomicAdd(word, step); }
inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}
inline void scheduling_barrier() {}
inline bool elect_sync() { return lane() == 0; }
template <int> void setmaxnreg_inc() {}
template <int> void setmaxnreg_dec() {}

inline void mbarrier_init(MBarrier& barrier, int arrivals) {
  reinterpret_cast<emulator::BarrierState&>(barrier) = {0, unsigned(arrivals), unsigned(arrivals), 0};
}

inline void mbarrier_wait(MBarrier& barrier, int parity) {
  emulator::block_until([&] { return reinterpret_cast<emulator::BarrierState&>(barrier).parity != parity; });
}

// cluster.cuh

inline u32 cluster_ctarank() { return emulator::fiber / blockDim.x; }
inline void fence_mbarrier_init() {}

inline void barrier_cluster_sync() {
  static emulator::Meeting meeting;
  meeting.attend(emulator::cluster_size * blockDim.x);
}

inline void st_async(float& to, float value, MBarrier& landed, int rank) {
  char* remote = emulator::shared_by_rank[rank];
  *reinterpret_cast<float*>(remote + cvta_to_shared(&to)) = value;
  emulator::settle(*reinterpret_cast<MBarrier*>(remote + cvta_to_shared(&landed)), 0, -int(sizeof value));
}

// copy.cuh

template <int kBytes> void cp_async(void* to, const void* from) {
  struct alignas(kBytes) Bytes { char each[kBytes]; };
  *static_cast<Bytes*>(to) = *static_cast<const Bytes*>(from);
}
inline void cp_async_wait_all() {}
inline void prefetch_l2(const void*) {}
template <class T> T ld_volatile(const T* from) { return *from; }
inline void st_global(uint4* to, const uint4& x, bool predicate) {
  if (predicate) *to = x;
}

template <bool kStreams = false, class T> T ld_global(const T* from) { return *from; }

// tma.cuh

// Calls visit(byte in shared memory, byte in the tensor or null) over a box, and returns its size.
template <class F> int for_each_byte(const void* box, const TensorMap& map, int token, int head, int channel, F visit) {
  const auto& tensor = reinterpret_cast<const emulator::Tensor&>(map);
  for (int row = 0; row < tensor.box_tokens; ++row, ++token) {
    char* start = tensor.base + (token * tensor.token_stride + head * tensor.head_stride + channel) * tensor.itemsize;
    for (int byte = 0; byte < 128; ++byte)
      visit(emulator::shared[emulator::swizzled(cvta_to_shared(box) + 128 * row + byte)],
            token >= 0 && token < tensor.tokens && channel + byte / tensor.itemsize < tensor.channels ? start + byte
                                                                                                      : nullptr);
  }
  return tensor.box_tokens * 128;
}

inline void cp_async_bulk_tensor_load(void* box, const TensorMap& map, int token, int head, int channel,
                                      MBarrier& landed) {
  const auto copy = [](char& to, char* from) { to = from ? *from : 0; };
  emulator::settle(landed, 0, -for_each_byte(box, map, token, head, channel, copy));
}

inline void cp_async_bulk_tensor_store(const void* box, const TensorMap& map, int token, int head, int channel) {
  for_each_byte(box, map, token, head, channel, [](char from, char* to) {
    if (to) *to = from;
  });
}

inline void cp_async_bulk(void* to, const void* from, int bytes, MBarrier& landed) {
  std::memcpy(to, from, bytes);
  emulator::settle(landed, 0, -bytes);
}

inline void cp_async_bulk_commit_and_wait() {}
inline void prefetch_tensormap(const TensorMap&) {}
inline void cp_async_bulk_prefetch_l2(const void*, int) {}

// mma.cuh

template <bool kTransposed> u16& block_element(u16* const* rows, int block, int which) {
  const int row = lane() / 4, column = lane() % 4 * 2 + which;
  return kTransposed ? rows[8 * block + column][row] : rows[8 * block + row][column];
}

template <bool kTransposed = false> FragA ldmatrix(void* row) {
  u16* const* rows = emulator::exchange(static_cast<u16*>(row));
  FragA x;
  for (int b = 0; b < 4; ++b)
    x.block[b] = block_element<kTransposed>(rows, b, 0) | u32(block_element<kTransposed>(rows, b, 1)) << 16;
  __syncwarp();
  return x;
}

template <bool kTransposed = false> void stmatrix(void* row, const FragA& x) {
  u16* const* rows = emulator::exchange(static_cast<u16*>(row));
  for (int b = 0; b < 4; ++b)
    for (int which = 0; which < 2; ++which) block_element<kTransposed>(rows, b, which) = x.block[b] >> 16 * which;
}

// sum + a b^T for this lane's four entries, given a(row, k) and b(column, k).
template <class A, class B> FragC multiply(int depth, A a, B b, FragC sum) {
  const int row = lane() / 4, column = lane() % 4 * 2;
  for (int k = 0; k < depth; ++k) {
    const float top = a(row, k), bottom = a(row + 8, k), left = b(column, k), right = b(column + 1, k);
    sum.top.x += top * left, sum.top.y += top * right, sum.bottom.x += bottom * left, sum.bottom.y += bottom * right;
  }
  return sum;
}

template <class T> float entry(const FragA& held, int row, int k) {
  return widen<T>(held.block[row / 8 + k / 8 * 2] >> k % 2 * 16);
}
inline int holder(int row, int k) { return row % 8 * 4 + k % 8 / 2; }

template <class T> FragC mma_m16n8k16(const FragA& a, u32 left, u32 right, FragC sum = {}) {
  struct Operands { FragA a, b; };
  const Operands* all = emulator::exchange(Operands{a, {left, 0, right, 0}});
  return multiply(
      16, [&](int i, int k) { return entry<T>(all[holder(i, k)].a, i, k); },
      [&](int j, int k) { return entry<T>(all[holder(j, k)].b, j, k); }, sum);
}

inline FragC mma_m16n8k8_bf16(u32 top, u32 bottom, u32 b, FragC sum) {
  return mma_m16n8k16<bf16>({top, bottom, 0, 0}, b, 0, sum);
}

inline float tf32_entry(float2 held, int k) { return truncate_to_tf32(k % 2 ? held.y : held.x); }
inline float tf32_entry(const FragC& held, int row, int k) { return tf32_entry(row < 8 ? held.top : held.bottom, k); }

inline FragC mma_m16n8k8_tf32(const FragC& a, float2 b, FragC sum = {}) {
  struct Operands {
    FragC a;
    float2 b;
  };
  const Operands* all = emulator::exchange(Operands{a, b});
  return multiply(
      8, [&](int i, int k) { return tf32_entry(all[holder(i, k)].a, i, k); },
      [&](int j, int k) { return tf32_entry(all[holder(j, k)].b, k); }, sum);
}

// wgmma.cuh

struct MatrixDescriptor {
  u32 start, next_columns;
  MatrixDescriptor operator+(int bytes) const { return {start + bytes, next_columns}; }
};

inline MatrixDescriptor swizzled_descriptor(const void* start, u32 next_columns) {
  return {cvta_to_shared(start), next_columns};
}
inline MatrixDescriptor unswizzled_descriptor(const void* start) { return {cvta_to_shared(start), 0}; }
inline void wgmma_fence() {}
inline void wgmma_commit_group() {}
template <class T> void fence_registers(T&) {}
template <class T> void wgmma_wait_group(T&) {}

inline float operand_entry(MatrixDescriptor operand, int row, int column) {
  const u32 address = operand.start + column / 64 * operand.next_columns + 128 * row + column % 64 * 2;
  return widen<bf16>(*reinterpret_cast<u16*>(emulator::shared + emulator::swizzled(address)));
}

template <int kCount, class B> void multiply_async(FragC (&sums)[kCount], const FragA& a, B b) {
  const FragA* all = emulator::exchange(a);
  for (int n = 0; n < kCount; ++n)
    sums[n] = multiply(
        16, [&](int i, int k) { return entry<bf16>(all[holder(i, k)], i, k); },
        [&](int j, int k) { return b(8 * n + j, k); }, sums[n]);
}

template <int kCount> void wgmma_tf32(FragC (&sums)[kCount], const FragC& a, MatrixDescriptor b, bool accumulate) {
  if (!accumulate) std::fill_n(sums, kCount, FragC{});
  const FragC* all = emulator::exchange(a);
  const float* blocks = reinterpret_cast<const float*>(emulator::shared + b.start);
  for (int n = 0; n < kCount; ++n)
    sums[n] = multiply(
        8, [&](int i, int k) { return tf32_entry(all[holder(i, k)], i, k); },
        [&](int j, int k) { return truncate_to_tf32(blocks[64 * n + k % 2 * 32 + holder(j, k)]); }, sums[n]);
}

template <int kCount> void wgmma_bf16(FragC (&sums)[kCount], const FragA& a, MatrixDescriptor b, bool accumulate) {
  if (!accumulate) std::fill_n(sums, kCount, FragC{});
  multiply_async(sums, a, [&](int j, int k) { return operand_entry(b, j, k); });
}

template <int kCount> void wgmma_bf16_transposed(FragC (&sums)[kCount], const FragA& a, MatrixDescriptor b) {
  multiply_async(sums, a, [&](int j, int k) { return operand_entry(b, k, j); });
}
