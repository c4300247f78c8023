// Copies by single threads.
#pragma once

// From device to shared memory, without passing through a register.
template <int kBytes> DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(kBytes) : "memory");
}

// Leaves nothing in the L1 for a later load to find.
template <class T> DEVICE T load_uncached(const T* from) { return *static_cast<const volatile T*>(from); }

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#if HINT & 1
#define LOAD_HINT ".L1::no_allocate"
#elif HINT & 4
#define LOAD_HINT ".L2::256B"
#elif HINT & 8
#define LOAD_HINT ".cg"
#else
#define LOAD_HINT ""
#endif
#if HINT & 2
#define STORE_HINT ".cs"
#elif HINT & 16
#define STORE_HINT ".cg"
#else
#define STORE_HINT ""
#endif
// For data that is used once.
template <class T> DEVICE T load_streaming(const T* from) {
  union { T value; u32 words[sizeof(T) / 4]; } x;
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; i += 4) {
    const u32* at = reinterpret_cast<const u32*>(from) + i;
    if constexpr (sizeof(T) == 8) asm volatile("ld.global" LOAD_HINT ".v2.b32 {%0, %1}, [%2];" : "=r"(x.words[0]), "=r"(x.words[1]) : "l"(at));
    else asm volatile("ld.global" LOAD_HINT ".v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x.words[i]), "=r"(x.words[i + 1]), "=r"(x.words[i + 2]), "=r"(x.words[i + 3]) : "l"(at));
  }
  return x.value;
}

template <class T> DEVICE void store_streaming(T* to, const T& value) {
  const union { T value; u32 words[sizeof(T) / 4]; } x = {value};
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; i += 4) {
    u32* at = reinterpret_cast<u32*>(to) + i;
    if constexpr (sizeof(T) == 8) asm volatile("st.global" STORE_HINT ".v2.b32 [%2], {%0, %1};" ::"r"(x.words[0]), "r"(x.words[1]), "l"(at));
    else asm volatile("st.global" STORE_HINT ".v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(x.words[i]), "r"(x.words[i + 1]), "r"(x.words[i + 2]), "r"(x.words[i + 3]), "l"(at));
  }
}
