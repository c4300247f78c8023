// A scan warp's 16 value rows of a state, and their way in from and out to device memory.
#pragma once

#include "../dither.cuh"
#include "fragment.cuh"
#include "params.cuh"

using State = Stacked[kDim / 8];

DEVICE const Source* source_of(const Params& params, const Job& job) {
  const bool resumes = params.source && job.kind <= kFirst && job.source >= 0;
  return resumes ? params.source + params.source_strides(job.source, job.head) : nullptr;
}

DEVICE float* carry(const Params& params, int index, int head) {
  return params.carries + (index * params.heads + head) * (kDim * kDim);
}

// Calls visit(pair, address) on each of this lane's pairs of neighbouring keys.
template <bool kByKeys, class T, class F> DEVICE void for_each_pair(State& state, T* matrix, int first_value, F visit) {
  constexpr int kKeyStride = kByKeys ? kDim : 1, kValueStride = kByKeys ? 1 : kDim;
  matrix += (first_value + lane_row()) * kValueStride + lane_column() * kKeyStride;
#pragma unroll
  for (int b = 0; b < kDim / 8; ++b) {
    visit(state[b].top, matrix + 8 * b * kKeyStride);
    visit(state[b].bottom, matrix + 8 * b * kKeyStride + 8 * kValueStride);
  }
}

template <bool kByKeys, bool kAligned, class T> DEVICE void load_rows(State& state, const T* matrix, int first_value) {
  for_each_pair<kByKeys>(state, matrix, first_value, [](float2& pair, const T* at) {
    if constexpr (kByKeys || !kAligned) pair = {to_float(at[0]), to_float(at[kByKeys ? kDim : 1])};
    else if constexpr (kSame<T, f32>) pair = *reinterpret_cast<const float2*>(at);
    else pair = unpack<T>(*reinterpret_cast<const u32*>(at));
  });
}

template <bool kByKeys, bool kAligned, class T> DEVICE void store_rows(State& state, T* matrix, int first_value) {
  for_each_pair<kByKeys>(state, matrix, first_value, [](float2& pair, T* at) {
    if constexpr (kByKeys || !kAligned) at[0] = from_float<T>(pair.x), at[kByKeys ? kDim : 1] = from_float<T>(pair.y);
    else if constexpr (kSame<T, f32>) *reinterpret_cast<float2*>(at) = pair;
    else *reinterpret_cast<u32*>(at) = pack<T>(pair);
  });
}

DEVICE void load_state(State& state, const Params& params, const Job& job, int first_value) {
  if (job.kind == kResumed) {
    load_rows<false, true>(state, carry(params, job.source, job.head), first_value);
  } else if (const Source* source = source_of(params, job)) {
    load_rows<kKeyMajor, kAlignedStates>(state, source, first_value);
  } else {
    const float2 identity = tabulate([&](int i, int j) { return float(job.kind == kTransition && i == j); });
#pragma unroll
    for (int b = 0; b < kDim / 8; ++b)
      state[b] = {8 * b == first_value ? identity : float2{}, 8 * b == first_value + 8 ? identity : float2{}};
  }
}

// Stores to a pool the state before token `end`. The later parts of a split row have no source, and round to nearest.
template <class T>
DEVICE void store_to_pool(State& state, T* matrix, const Params& params, const Job& job, int end, int first_value) {
  if constexpr (kMayStall<T>) {
    if (const Source* source = source_of(params, job); source && end > 0) {
      State rounded;
      load_rows<kKeyMajor, kAlignedStates>(rounded, source, first_value);
      const Input* key = params.k + params.k_strides(end - 1, job.head / params.group) + 4 * lane();
      const u32 salt = salt_of({to_float(key[0]), to_float(key[1]), to_float(key[2]), to_float(key[3])});
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto of = [&](Stacked& block) -> float2& { return half ? block.bottom : block.top; };
        u32 sum = 0;
#pragma unroll
        for (Stacked& block : rounded) sum += sum_of_halves(pack<T>(of(block)));
        const Dither<T> dither(salt + __reduce_add_sync(kAllLanes, sum));
        const u32 entry = (first_value + 8 * half + lane_row()) * kDim + lane_column();
#pragma unroll
        for (int b = 0; b < kDim / 8; ++b) {
          const u32 before = pack<T>(of(rounded[b]));
          const auto unmoved = [&](u32 bits, int which) { return !u16((bits ^ before) >> 16 * which); };
          of(rounded[b]) = dither.where(of(state[b]), entry + 8 * b, unmoved);
        }
      }
      return store_rows<kKeyMajor, kAlignedStates>(rounded, matrix, first_value);
    }
  }
  store_rows<kKeyMajor, kAlignedStates>(state, matrix, first_value);
}

DEVICE void store_state(State& state, const Params& params, const Job& job, int first_value) {
  if (job.kind == kTransition) {  // transposed, as the chain reads it
    store_rows<true, true>(state, carry(params, job.target, job.head), first_value);
  } else if (job.kind == kFirst || job.kind == kLocal) {
    store_rows<false, true>(state, carry(params, job.target, job.head), first_value);
  } else if (job.target >= 0) {
    Target* target = params.target + params.target_strides(job.target, job.head);
    store_to_pool(state, target, params, job, job.token + job.remaining, first_value);
  }
}

// Where the state after this chunk goes, or -1.
DEVICE int snapshot_slot(const Params& params, const Job& job) {
  return kSnapshots && job.has_output() && job.remaining >= kChunk ? params.snapshot_slots[job.token / kChunk + 1] : -1;
}

DEVICE void store_snapshot(State& state, const Params& params, const Job& job, int slot, int first_value) {
  Snapshot* matrix = params.snapshots + params.snapshot_strides(slot, job.head);
  store_to_pool(state, matrix, params, job, job.token + kChunk, first_value);
}
