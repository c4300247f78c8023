// Asynchronous products of a warpgroup. Each warp gives 16 rows of the left operand from registers.
#pragma once

// A right operand in shared memory. Only the low half of its descriptor changes at run time.
struct MatrixDescriptor {
  u32 low, high;
  DEVICE MatrixDescriptor operator+(int bytes) const { return {low + (bytes >> 4), high}; }
  DEVICE u64 bits() const {
    u64 both;
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
    return both;
  }
};

DEVICE MatrixDescriptor make_descriptor(const void* start, u32 leading_bytes, u32 stride_bytes, u32 swizzle) {
  u32 units;  // hidden from the compiler, which would otherwise redo the arithmetic in 64 bits
  asm("shr.u32 %0, %1, 4;" : "=r"(units) : "r"(cvta_to_shared(start)));
  return {units + (leading_bytes >> 4 << 16), stride_bytes >> 4 | swizzle << 30};
}

// A matrix with the 128-byte swizzle. If it has more than 64 columns, the next 64 start `next_columns` bytes on.
DEVICE MatrixDescriptor swizzled_descriptor(const void* start, int next_columns) {
  return make_descriptor(start, next_columns, 1024, 1);
}

// A matrix of 8x8 blocks of floats, each stored as every lane's first entry and then every lane's second.
DEVICE MatrixDescriptor unswizzled_descriptor(const void* start) { return make_descriptor(start, 128, 256, 0); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Stops the compiler from moving any use of these registers across this point.
DEVICE void fence_registers(FragC& x) {
  asm volatile("" : "+f"(x.top.x), "+f"(x.top.y), "+f"(x.bottom.x), "+f"(x.bottom.y));
}

template <int kCount> DEVICE void fence_registers(FragC (&sums)[kCount]) {
#pragma unroll
  for (FragC& x : sums) fence_registers(x);
}

DEVICE void fence_registers(FragA& x) {
  asm volatile("" : "+r"(x.block[0]), "+r"(x.block[1]), "+r"(x.block[2]), "+r"(x.block[3])::"memory");
}

// Waits for every committed product. `sums` may be read only afterwards.
template <int kCount> DEVICE void wgmma_wait_group(FragC (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  fence_registers(sums);
}

// clang-format off
#define SUMS_1(use, i) use(sums[i].top.x), use(sums[i].top.y), use(sums[i].bottom.x), use(sums[i].bottom.y)
#define SUMS_4(use, i) SUMS_1(use, i), SUMS_1(use, i + 1), SUMS_1(use, i + 2), SUMS_1(use, i + 3)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_48 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_64 FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define INPUTS "r"(a.block[0]), "r"(a.block[1]), "r"(a.block[2]), "r"(a.block[3]), "l"(b.bits())
// One product of 32 or 64 columns, as `sums` has 4 or 8 blocks.
#define WGMMA_AS(depth_and_types, flags, use)                                                                  \
  if constexpr (kCount == 4)                                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32" depth_and_types " {" FIRST_16 "},"                      \
                 " {%16, %17, %18, %19}, %20, " flags ";" : SUMS_4(use, 0) : INPUTS);                          \
  else                                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64" depth_and_types " {" FIRST_32 "},"                      \
                 " {%32, %33, %34, %35}, %36, " flags ";" : SUMS_4(use, 0), SUMS_4(use, 4) : INPUTS)
#define WGMMA(depth_and_types, flags)               \
  if (accumulate) {                                 \
    WGMMA_AS(depth_and_types, "1" flags, "+f");     \
  } else {                                          \
    WGMMA_AS(depth_and_types, "0" flags, "=f");     \
  }
// clang-format on

// sums (+)= a b^T in bf16, where each row of b has 16 columns.
template <int kCount>
DEVICE void wgmma_bf16(FragC (&sums)[kCount], const FragA& a, MatrixDescriptor b, bool accumulate) {
  static_assert(kCount == 4 || kCount == 8, "only n32 and n64 are wrapped");
  WGMMA("k16.f32.bf16.bf16", ", 1, 1, 0");
}

// sums (+)= left b^T in tf32, where b is a column of blocks. Its columns are permuted as in `mma_m16n8k8_tf32`.
template <int kCount>
DEVICE void wgmma_tf32(FragC (&sums)[kCount], const FragC& left, MatrixDescriptor b, bool accumulate) {
  static_assert(kCount == 4 || kCount == 8, "only n32 and n64 are wrapped");
  const FragA a = {__float_as_uint(left.top.x), __float_as_uint(left.bottom.x), __float_as_uint(left.top.y),
                   __float_as_uint(left.bottom.y)};
  WGMMA("k8.f32.tf32.tf32", ", 1, 1");
}

// sums += a b in bf16, where b is 16 rows of 64, 96 or 128 columns.
DEVICE void wgmma_bf16_transposed(FragC (&sums)[8], const FragA& a, MatrixDescriptor b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32
               "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : SUMS_4("+f", 0), SUMS_4("+f", 4)
               : INPUTS);
}

DEVICE void wgmma_bf16_transposed(FragC (&sums)[12], const FragA& a, MatrixDescriptor b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16 {" FIRST_48
               "}, {%48, %49, %50, %51}, %52, 1, 1, 1, 1;"
               : SUMS_4("+f", 0), SUMS_4("+f", 4), SUMS_4("+f", 8)
               : INPUTS);
}

DEVICE void wgmma_bf16_transposed(FragC (&sums)[16], const FragA& a, MatrixDescriptor b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_64
               "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
               : SUMS_4("+f", 0), SUMS_4("+f", 4), SUMS_4("+f", 8), SUMS_4("+f", 12)
               : INPUTS);
}

#undef SUMS_1
#undef SUMS_4
#undef FIRST_16
#undef FIRST_32
#undef FIRST_48
#undef FIRST_64
#undef INPUTS
#undef WGMMA_AS
#undef WGMMA
