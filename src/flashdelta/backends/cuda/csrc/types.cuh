// Scalar and fragment types. NVRTC has no standard headers, and these few need none.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 { u16 bits; };
struct f16 { u16 bits; };
using f32 = float;
using i32 = int;

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool kFirst, class A, class B> using Either = typename Choice<kFirst, A, B>::Type;

// Fragments are made of 8x8 blocks. A lane holds two entries of each: row lane / 4, columns 2 (lane % 4) and the next.
//
//    FragA, 16x16       FragC, 16x8
//    +-----+-----+      +--------+
//    |  0  |  2  |      |  top   |
//    +-----+-----+      +--------+
//    |  1  |  3  |      | bottom |
//    +-----+-----+      +--------+

// The left operand of a 16-bit product, packed or as floats.
struct FragA { u32 block[4]; };
struct FloatFragA { float2 block[4]; };

// An fp32 accumulator.
struct FragC { float2 top, bottom; };

struct alignas(64) TensorMap { u64 opaque[16]; };
struct alignas(8) MBarrier { u64 opaque; };
