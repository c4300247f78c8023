// Matrix instructions of one warp.
#pragma once

// Lanes 8b to 8b + 7 give the addresses of the 16-byte rows of block b. Transposing acts on each block.
template <bool kTransposed = false> DEVICE FragA ldmatrix(const void* row) {
  FragA x;
#define LDMATRIX(modifier)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x.block[0]), "=r"(x.block[1]), "=r"(x.block[2]), "=r"(x.block[3])       \
               : "r"(cvta_to_shared(row))                                                     \
               : "memory")
  if constexpr (kTransposed) LDMATRIX(".trans");
  else LDMATRIX("");
#undef LDMATRIX
  return x;
}

template <bool kTransposed = false> DEVICE void stmatrix(void* row, const FragA& x) {
#define STMATRIX(modifier)                                                                                    \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 [%4], {%0, %1, %2, %3};"                 \
               :                                                                                              \
               : "r"(x.block[0]), "r"(x.block[1]), "r"(x.block[2]), "r"(x.block[3]), "r"(cvta_to_shared(row)) \
               : "memory")
  if constexpr (kTransposed) STMATRIX(".trans");
  else STMATRIX("");
#undef STMATRIX
}

// sum + a [left, right]^T, for a 16x16 fragment and two blocks of T.
template <class T> DEVICE FragC mma_m16n8k16(const FragA& a, u32 left, u32 right, FragC sum = {}) {
#define MMA(type)                                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                     \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
      : "+f"(sum.top.x), "+f"(sum.top.y), "+f"(sum.bottom.x), "+f"(sum.bottom.y) \
      : "r"(a.block[0]), "r"(a.block[1]), "r"(a.block[2]), "r"(a.block[3]), "r"(left), "r"(right))
  if constexpr (kSame<T, bf16>) MMA("bf16");
  else MMA("f16");
#undef MMA
  return sum;
}

// sum + [top; bottom] b^T, for single blocks of bf16.
DEVICE FragC mma_m16n8k8_bf16(u32 top, u32 bottom, u32 b, FragC sum) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sum.top.x), "+f"(sum.top.y), "+f"(sum.bottom.x), "+f"(sum.bottom.y)
      : "r"(top), "r"(bottom), "r"(b));
  return sum;
}

// sum + a b^T in tf32. The instruction expects a lane to hold columns t and t + 4, not 2t and 2t + 1, but both
// operands are permuted alike, so accumulators feed it as they are.
DEVICE FragC mma_m16n8k8_tf32(const FragC& a, float2 b, FragC sum = {}) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum.top.x), "+f"(sum.top.y), "+f"(sum.bottom.x), "+f"(sum.bottom.y)
      : "r"(__float_as_uint(a.top.x)), "r"(__float_as_uint(a.bottom.x)), "r"(__float_as_uint(a.top.y)),
        "r"(__float_as_uint(a.bottom.y)), "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
  return sum;
}
