// A scan warp's 16 value rows of a state, and how they are loaded and stored.
#pragma once

#include "../dither.cuh"
#include "../vector.cuh"
#include "fragment.cuh"
#include "params.cuh"
#include "stage.cuh"

using State = FragC[kKeyDim / 8];

DEVICE const Source* source_of(const Params& params, const Job& job) {
  const bool resumes = params.source && job.partial_source < 0 && job.source >= 0;
  return resumes ? params.source + params.source_strides(job.source, job.band.head()) : nullptr;
}

// Calls visit(pair, address, block, half) on each of this lane's pairs of neighbouring keys.
template <bool kByKeys, class T, class F> DEVICE void for_each_pair(State& state, T* matrix, int first_value, F visit) {
  constexpr int kKeyStride = kByKeys ? kValueDim : 1, kValueStride = kByKeys ? 1 : kKeyDim;
  matrix += (first_value + lane_row()) * kValueStride + lane_column() * kKeyStride;
#pragma unroll
  for (int b = 0; b < kKeyDim / 8; ++b) {
    visit(state[b].top, matrix + 8 * b * kKeyStride, b, 0);
    visit(state[b].bottom, matrix + 8 * b * kKeyStride + 8 * kValueStride, b, 1);
  }
}

template <bool kByKeys, bool kAligned, class T> DEVICE void load_rows(State& state, const T* matrix, int first_value) {
  for_each_pair<kByKeys>(state, matrix, first_value, [](float2& pair, const T* at, int, int) {
    if constexpr (kByKeys || !kAligned) pair = {to_float(at[0]), to_float(at[kByKeys ? kValueDim : 1])};
    else if constexpr (kSame<T, f32>) pair = *reinterpret_cast<const float2*>(at);
    else pair = unpack<T>(*reinterpret_cast<const u32*>(at));
  });
}

template <bool kByKeys, bool kAligned, class T> DEVICE void store_pair(T* at, float2 pair) {
  constexpr int kKeyStride = kByKeys ? kValueDim : 1;
  if constexpr (kByKeys || !kAligned) at[0] = from_float<T>(pair.x), at[kKeyStride] = from_float<T>(pair.y);
  else if constexpr (kSame<T, f32>) *reinterpret_cast<float2*>(at) = pair;
  else *reinterpret_cast<u32*>(at) = pack<T>(pair);
}

template <bool kByKeys, bool kAligned, class T> DEVICE void store_rows(State& state, T* matrix, int first_value) {
  for_each_pair<kByKeys>(state, matrix, first_value,
                         [](float2& pair, T* at, int, int) { store_pair<kByKeys, kAligned>(at, pair); });
}

DEVICE void load_state(State& state, const Params& params, const Job& job, int first_row) {
  if (job.partial_source >= 0) {
    load_rows<false, true>(state, partial_state(params, job.partial_source), first_row);
  } else if (const Source* source = source_of(params, job); source && job.band.has_row(first_row)) {
    load_rows<kKeyMajor, kAlignedStates>(state, source, job.band.first_value() + first_row);
    if constexpr (sizeof(Source) == 2) fence_registers(state);  // or some variants spill the state in every chunk
  } else {
    const float2 identity = tabulate([&](int i, int j) { return float(job.kind == kTransition && i == j); });
#pragma unroll
    for (int b = 0; b < kKeyDim / 8; ++b)
      state[b] = {8 * b == first_row ? identity : float2{}, 8 * b == first_row + 8 ? identity : float2{}};
  }
}

// Finds the entries that no write has moved since a sequence resumed, in a state that is stored.
//
// A sequence of one chunk has had only that chunk's decay. Otherwise no job need know the total, and a checkpoint has
// no registers for it, so any entry that has stayed close counts.
template <class T> class Unmoved {
 public:
  Unmoved() = default;

  DEVICE explicit Unmoved(const ChunkInfo& info) {
    if constexpr (kMayStall<T>) {
      if (info.chunk.token != info.job.start || info.chunk.count == 0) return;
      knows_decay_ = true;
#pragma unroll
      for (int b = 0; b < kFactors; ++b) changes_[b] = pack<T>(info.decay.of_block(b) - float2{1.f, 1.f});
    }
  }

  // Bits 0 and 16, for a pair in a block of keys.
  DEVICE u32 operator()(float2 pair, u32 resumed, int block) const {
    if (knows_decay_)
      return set_eq_x2<T>(pack<T>(pair), decayed_pair<T>(resumed, changes_[block % kFactors])) & 0x10001;
    const auto is_close = [](float now, float before) { return fabsf(now - before) < kClose * fabsf(before); };
    return is_close(pair.x, unpack<T>(resumed).x) | is_close(pair.y, unpack<T>(resumed).y) << 16;
  }

 private:
  static constexpr int kFactors = kChannelDecay ? kKeyDim / 8 : 1;
  static constexpr float kClose = kSame<T, bf16> ? 0x1p-4f : 0x1p-7f;  // 8 to 16 units in the last place
  u32 changes_[kFactors] = {};
  bool knows_decay_ = false;
};

// Stores to a pool the state before token `end`.
template <class T>
DEVICE void store_to_pool(State& state, T* matrix, const Unmoved<T>& find_unmoved, const Params& params, const Job& job,
                          int end, int first_row) {
  if (!job.band.has_row(first_row)) return;
  const int first_value = job.band.first_value() + first_row;
  if constexpr (!kMayStall<T>) {
    store_rows<kKeyMajor, kAlignedStates>(state, matrix, first_value);
  } else {
    const Input* key = params.k + params.k_strides(end - 1, job.band.head() / params.group);
    const u32 salt = end > job.start ? salt_of(load_channels(key, kKeyDim).at) : 0;
    // All loads come first, because the source may be the target.
    u32 unmoved[2] = {}, sums[2] = {};
    const bool resumes = params.source && job.origin >= 0;
    const T* source = resumes ? params.source + params.source_strides(job.origin, job.band.head()) : matrix;
    for_each_pair<kKeyMajor>(state, source, first_value, [&](float2& pair, const T* at, int b, int half) {
      const u32 word = !resumes                       ? 0
                       : !kKeyMajor && kAlignedStates ? *reinterpret_cast<const u32*>(at)
                                                      : at[0].bits | u32(at[kKeyMajor ? kValueDim : 1].bits) << 16;
      const bool is_gone = kSnapshots && job.origin == kOverwritten;
      const u32 numbers = (pair.x == pair.x) | (pair.y == pair.y) << 16;
      unmoved[half] |= (is_gone ? numbers : find_unmoved(pair, word, b)) << b, sums[half] += word;
    });
    const StallGuard<T> top(salt + __reduce_add_sync(kFullMask, sums[0]));
    const StallGuard<T> bottom(salt + __reduce_add_sync(kFullMask, sums[1]));
    const u32 first_entry = pinned<true>((first_value + lane_row()) * kKeyDim + lane_column());
    for_each_pair<kKeyMajor>(state, matrix, first_value, [&](float2& pair, T* at, int b, int half) {
      const u32 index = first_entry / 2 + 4 * half * kKeyDim + 4 * b;
      const u32 rounded = (half ? bottom : top).pack(pair, (unmoved[half] >> b & 0x10001) * 0xffff, index);
      store_pair<kKeyMajor, kAlignedStates>(at, unpack<T>(rounded));
    });
  }
}

// In the order that the chain reads it: by 16 rows, by 8 columns, by column, and then by row.
DEVICE void store_transition(State& state, float* matrix, int first_row) {
  matrix += first_row * kKeyDim + lane_column() * 16 + lane_row();
#pragma unroll
  for (int b = 0; b < kKeyDim / 8; ++b, matrix += 8 * 16)
    matrix[0] = state[b].top.x, matrix[8] = state[b].bottom.x, matrix[16] = state[b].top.y,
    matrix[24] = state[b].bottom.y;
}

DEVICE void store_state(State& state, const Unmoved<Target>& unmoved, const Params& params, const Job& job,
                        int first_row) {
  if (job.kind == kTransition) {
    store_transition(state, partial_state(params, job.partial_target), first_row);
  } else if (job.partial_target >= 0) {
    store_rows<false, true>(state, partial_state(params, job.partial_target), first_row);
  } else if (job.target >= 0) {
    Target* target = params.target + params.target_strides(job.target, job.band.head());
    store_to_pool(state, target, unmoved, params, job, job.start + job.end, first_row);
  }
}

DEVICE void store_snapshot(State& state, const Params& params, const ChunkInfo& info, int first_row) {
  const Chunk& chunk = info.chunk;
  Snapshot* matrix = params.snapshots + params.snapshots_strides(chunk.snapshot, info.job.band.head());
  store_to_pool(state, matrix, Unmoved<Snapshot>(), params, info.job, chunk.token + chunk.count, first_row);
}
