// A thread's part of a state, and how it is loaded and stored.
#pragma once

#include "locate.cuh"
#include "rounding.cuh"
#include "shared.cuh"

struct State { Quad rows[kRows][4]; };

template <class T> struct alignas(kRunQuads * 4 * sizeof(T) < 16 ? 8 : 16) Run { PackedQuad<T> quads[kRunQuads]; };

// A state as it was loaded. Widening waits for the loads, so it is left until the state is needed.
struct StoredState { Run<Source> rows[kRows][4 / kRunQuads]; };

// Calls visit(row, run, address) on each of this thread's runs of a matrix.
template <class T, class F> DEVICE void for_each_run(T* matrix, const Place& place, F visit) {
  matrix += place.first_value() * kKeyDim + lane() % 8 * 4 * kRunQuads;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int run = 0; run < 4 / kRunQuads; ++run) visit(r, run, matrix + r * kKeyDim + run * 32 * kRunQuads);
  }
}

// While the previous kernel still runs, starts the state on its way to the L2. That kernel may yet change the
// indices, but a wrong guess costs only bandwidth.
DEVICE void prefetch_state(const Params& params, const Place& place) {
  if (!kAlignedStates || place.sequence >= params.early_sequences || threadIdx.x != 32 * kWarps - 1) return;
  int column = 0, slot = place.sequence;
  if constexpr (kTable && kHas<Accepted>)
    column = ld_volatile(params.accepted + params.accepted_strides(place.sequence)) - 1;
  if (kTable && u32(column) >= params.table_width) return;
  if constexpr (kHas<Slot>) slot = ld_volatile(params.slots + params.slots_strides(place.sequence, column));
  if (u32(slot) >= params.slot_count) return;
  constexpr int kEntries = kValueDim * kKeyDim / kCtasPerHead;
  cp_async_bulk_prefetch_l2(params.source + params.source_strides(slot, place.head) + place.cta * kEntries,
                            kEntries * sizeof(Source));
}

DEVICE StoredState fetch_state(const Params& params, const Place& place, const Sequence& seq) {
  StoredState stored = {};
  if (!params.source || seq.source < 0) return stored;
  const Source* matrix = params.source + params.source_strides(seq.source, place.head);
  for_each_run(matrix, place, [&](int r, int run, const Source* at) {
    if constexpr (kAlignedStates) {
      stored.rows[r][run] = ld_global(reinterpret_cast<const Run<Source>*>(at));
    } else {
#pragma unroll
      for (int quad = 0; quad < kRunQuads; ++quad) {
        const Quad entries = Quad::of([&](int i) { return to_float(at[4 * quad + i]); });
        stored.rows[r][run].quads[quad] = PackedQuad<Source>::of(entries);
      }
    }
  });
  return stored;
}

DEVICE State widen(const StoredState& stored) {
  State state;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int quad = 0; quad < 4; ++quad)
      state.rows[r][quad] = stored.rows[r][quad / kRunQuads].quads[quad % kRunQuads].widen();
  }
  return state;
}

// Rounding needs the state that was resumed. With a journal and four rows there are no registers to keep it in, so it
// is loaded again. A journal saves no snapshots, so nothing has overwritten it.
constexpr bool kReloads = kJournal && kRows == 4 && kMayStall<Target> && !kStochastic;

// The low bytes of the entries that were resumed. See `Dither::where_unmoved`.
struct Resumed { u32 tails[kRows][4]; };

DEVICE u32& resumed_sum() { return static_shared_memory<Shared>().resumed_sums[threadIdx.x * kRows / 64]; }

DEVICE Resumed remember(const StoredState& stored) {
  Resumed resumed = {};
  if (kStochastic || !kMayStall<Target>) return resumed;
  u32 sum = 0;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) {
      const PackedQuad<Source>& x = stored.rows[r][quad / kRunQuads].quads[quad % kRunQuads];
      resumed.tails[r][quad] = tails_of(x), sum += sum_of_halves(x.words[0]) + sum_of_halves(x.words[1]);
    }
  }
#pragma unroll
  for (int distance = 32 / kRows; distance > 0; distance /= 2) sum += __shfl_xor_sync(kFullMask, sum, distance);
  if (lane() % (64 / kRows) == 0) resumed_sum() = sum;  // there is no register for it
  __syncwarp();
  return resumed;
}

template <class T>
DEVICE void store_matrix(const State& state, const Resumed& resumed, T* matrix, const Place& place, Rounding<T> round) {
  for_each_run(matrix, place, [&](int r, int run, T* at) {
    Quad quads[kRunQuads];
#pragma unroll
    for (int quad = 0, held = run * kRunQuads; quad < kRunQuads; ++quad, ++held)
      quads[quad] = round(state.rows[r][held], resumed.tails[r][held], u32(at - matrix) + 4 * quad);
    if constexpr (kAlignedStates) {
      Run<T> packed;
#pragma unroll
      for (int quad = 0; quad < kRunQuads; ++quad) packed.quads[quad] = PackedQuad<T>::of(quads[quad]);
      *reinterpret_cast<Run<T>*>(at) = packed;
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kRunQuads; ++i) at[i] = from_float<T>(quads[i / 4].at[i % 4]);
    }
  });
}

// `key` is that of the latest token that the state includes.
DEVICE void store_state(const State& state, const Resumed& resumed, KeyCells<>& key, const Params& params,
                        const Place& place, const Sequence& seq) {
  if (seq.target < 0) return;
  Target* matrix = params.target + params.target_strides(seq.target, place.head);
  const Resumed before = kReloads ? remember(fetch_state(params, place, seq)) : resumed;
  store_matrix(state, before, matrix, place, {params, place, kOwnState, key.own(), resumed_sum()});
}

DEVICE void store_snapshot(const State& state, const Resumed& resumed, Token& token, const Params& params,
                           const Place& place, int t) {
  const SnapshotIndex& saved = token.snapshot;
  if (!kSnapshots || saved.slot < 0) return;
  const u64 head = params.snapshots_strides(params.staged ? place.sequence : saved.slot, place.head);
  Snapshot* matrix = params.snapshots + head + u64(u32(saved.column)) * params.snapshots_strides.column;
  store_matrix(state, resumed, matrix, place, {params, place, u32(t), token.key().own(), resumed_sum()});
}
