// Asynchronous bf16 products of a warpgroup. Each warp gives 16 rows of the left operand from registers.
#pragma once

// Describes a right operand made of 128-byte swizzled rows. Groups of 8 rows are 1024 bytes apart, and where the
// operand is wider than one row, its next 64 columns start `next_columns` bytes on.
DEVICE u64 describe_operand(const void* start, int next_columns) {
  const u32 low = shared_address(start) >> 4 | (next_columns >> 4) << 16;
  const u32 high = 1024 >> 4 | 1 << 30;
  return u64(high) << 32 | low;
}

DEVICE u64 advance_operand(u64 operand, int bytes) { return operand >> 32 << 32 | (u32(operand) + (bytes >> 4)); }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Stops the compiler from moving any use of these registers across this point.
template <int kCount> DEVICE void pin(Stacked (&sums)[kCount]) {
#pragma unroll
  for (Stacked& s : sums) asm volatile("" : "+f"(s.top.x), "+f"(s.top.y), "+f"(s.bottom.x), "+f"(s.bottom.y)::"memory");
}

DEVICE void pin(Packed& x) {
  asm volatile("" : "+r"(x.block[0]), "+r"(x.block[1]), "+r"(x.block[2]), "+r"(x.block[3])::"memory");
}

template <int kCount> DEVICE void await_products(Stacked (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

#define SUM_AS(use, i) use(sums[i].top.x), use(sums[i].top.y), use(sums[i].bottom.x), use(sums[i].bottom.y)
#define SUM(i) SUM_AS("+f", i)
#define LEFT "r"(a.block[0]), "r"(a.block[1]), "r"(a.block[2]), "r"(a.block[3])

// sums (+)= a b^T, where b is 32 rows of 16 columns.
template <bool kAccumulate> DEVICE void multiply_by_rows(Stacked (&sums)[4], const Packed& a, u64 b) {
#define MULTIPLY(use)                                                              \
  asm volatile(                                                                    \
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16"                       \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"   \
      " {%16, %17, %18, %19}, %20, %21, 1, 1, 0;"                                  \
      : SUM_AS(use, 0), SUM_AS(use, 1), SUM_AS(use, 2), SUM_AS(use, 3)             \
      : LEFT, "l"(b), "n"(int(kAccumulate)))
  if constexpr (kAccumulate) MULTIPLY("+f");
  else MULTIPLY("=f");
#undef MULTIPLY
}

// sums += a b, where b is 16 rows of 128 columns.
DEVICE void multiply_by_columns(Stacked (&sums)[16], const Packed& a, u64 b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
      " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
      " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
      " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
      " {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
      : SUM(0), SUM(1), SUM(2), SUM(3), SUM(4), SUM(5), SUM(6), SUM(7),
        SUM(8), SUM(9), SUM(10), SUM(11), SUM(12), SUM(13), SUM(14), SUM(15)
      : LEFT, "l"(b));
}

#undef SUM_AS
#undef SUM
#undef LEFT
