// Conversions, packed arithmetic and the special-function unit.
#pragma once

template <class T> DEVICE float2 unpack(u32 pair) {
  if constexpr (kSame<T, bf16>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 x;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(x.x), "=f"(x.y) : "r"(pair));
  return x;
}

template <class T> DEVICE u32 pack(float2 x) {
  u32 pair;
  if constexpr (kSame<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x.x), "f"(x.y));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x.x), "f"(x.y));
  return pair;
}

// Infinities become the largest finite values. NaN stays NaN.
DEVICE u32 cvt_satfinite_f16x2(float2 x) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x.x), "f"(x.y));
  return pair;
}

DEVICE float cvt_tf32(float x) {
  u32 bits;
  if constexpr (__CUDA_ARCH__ >= 900) asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  else asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// It is volatile so that it stays in its loop: hoisted out, the parts of a whole state would not fit the registers.
DEVICE float truncate_to_tf32(float x) {
  asm volatile("and.b32 %0, %0, 0xffffe000;" : "+f"(x));
  return x;
}

DEVICE u32 mul_bf16x2(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <class T> DEVICE u32 fma_x2(u32 a, u32 b, u32 c) {
  if constexpr (kSame<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// All ones in each half that is equal. Before sm_90, bf16 is compared as fp16, so from 2^121 on it is never equal.
template <class T> DEVICE u32 set_eq_x2(u32 a, u32 b) {
  if constexpr (kSame<T, bf16> && __CUDA_ARCH__ >= 900) asm("set.eq.u32.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("set.eq.u32.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Both maximums pass NaN on.
DEVICE u32 max_nan_f16x2(u32 a, u32 b) {
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float ex2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float rsqrt_approx(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
