// Copies by single threads.
#pragma once

// From device to shared memory, without passing through a register.
template <int kBytes> DEVICE void cp_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
               :
               : "r"(cvta_to_shared(to)), "l"(from), "n"(kBytes)
               : "memory");
}

// Leaves nothing in the L1 for a later load to find.
template <class T> DEVICE T ld_volatile(const T* from) { return *static_cast<const volatile T*>(from); }

DEVICE void prefetch_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A vector load that the compiler cannot move down to the first use of its result. If it streams, what it brings
// is the first to leave the caches.
template <bool kStreams = false, class T> DEVICE T ld_global(const T* from) {
  union {
    T value;
    u32 words[sizeof(T) / 4];
  } x;
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; i += 4) {
    const u32* at = reinterpret_cast<const u32*>(from) + i;
    u32* to = x.words + i;
    if constexpr (sizeof(T) == 4) {
      asm volatile("ld.global.b32 %0, [%1];" : "=r"(to[0]) : "l"(at));
    } else if constexpr (sizeof(T) == 8) {
      asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(at));
    } else if constexpr (kStreams) {
      asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(at));
    } else {
      asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(at));
    }
  }
  return x.value;
}

// One wide store, if the predicate holds. The compiler would split some of a run of them, and branch around each.
DEVICE void st_global(uint4* to, const uint4& x, bool predicate) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}"
               :
               : "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(u32(predicate)));
}
