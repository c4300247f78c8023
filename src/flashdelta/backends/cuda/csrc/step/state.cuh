// A thread's part of a state, and how it is loaded and stored.
#pragma once

#include "locate.cuh"
#include "rounding.cuh"
#include "shared.cuh"

struct State { Quad rows[kRows][kQuads]; };

template <class T> struct alignas(kRunQuads * 4 * sizeof(T) < 16 ? 8 : 16) Run { PackedQuad<T> quads[kRunQuads]; };

// A state as it was loaded. Widening waits for the loads, so it is left until the state is needed.
struct StoredState {
  Run<Source> rows[kRows][kQuads / kRunQuads];

  DEVICE const PackedQuad<Source>& quad(int row, int index) const {
    return rows[row][index / kRunQuads].quads[index % kRunQuads];
  }
};

// Swaps the axes of kOuter runs of kInner entries, and gives one run of the result.
template <class T, int kInner, int kOuter>
DEVICE Packed<T, kOuter> transposed(const Packed<T, kInner> (&runs)[kOuter], int index) {
  Packed<T, kOuter> x;
#pragma unroll
  for (int i = 0; i < x.kWords; ++i) {
    if constexpr (kSame<T, f32>) x.words[i] = runs[i].words[index];
    else
      x.words[i] =
          __byte_perm(runs[2 * i].words[index / 2], runs[2 * i + 1].words[index / 2], index % 2 ? 0x7632 : 0x5410);
  }
  return x;
}

// A [K, V] state as it was loaded: the thread's rows of each of its keys.
struct StoredColumns {
  Packed<Source, kRows> keys[kQuads][4];

  DEVICE operator StoredState() const {
    StoredState stored;
#pragma unroll
    for (int index = 0; index < kRows * kQuads; ++index)
      stored.rows[index / kQuads][index % kQuads].quads[0] = transposed(keys[index % kQuads], index / kQuads);
    return stored;
  }
};
using FetchedState = Either<kKeyMajor, StoredColumns, StoredState>;

// Where this thread's entries start in a [V, K] matrix, and each of its runs from there.
DEVICE u32 first_entry(const Place& place) { return place.first_value() * kKeyDim + lane_across() * 4 * kRunQuads; }
DEVICE u32 run_offset(int row, int run) { return row * kKeyDim + run * 4 * kLanesAcross * kRunQuads; }

// Calls visit(row, run, address) on each of this thread's runs of a matrix.
template <class T, class F> DEVICE void for_each_run(T* matrix, const Place& place, F visit) {
  matrix += first_entry(place);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int run = 0; run < kQuads / kRunQuads; ++run) visit(r, run, matrix + run_offset(r, run));
  }
}

// Calls visit(quad, address of its first key) on each of this thread's quads of a [K, V] matrix.
template <class T, class F> DEVICE void for_each_quad(T* matrix, const Place& place, F visit) {
  matrix += lane_across() * 4 * kValueDim + place.first_value();
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) visit(quad, matrix + quad * kLanesAcross * 4 * kValueDim);
}

DEVICE void fetch_matrix(StoredColumns& stored, const Source* matrix, const Place& place) {
  using Column = Packed<Source, kRows>;
  for_each_quad(matrix, place, [&](int quad, const Source* at) {
#pragma unroll
    for (int i = 0; i < 4; ++i, at += kValueDim) {
      if constexpr (kAlignedStates) stored.keys[quad][i] = ld_global(reinterpret_cast<const Column*>(at));
      else stored.keys[quad][i] = Column::of(Floats<kRows>::of([&](int r) { return to_float(at[r]); }));
    }
  });
}

DEVICE void fetch_matrix(StoredState& stored, const Source* matrix, const Place& place) {
  for_each_run(matrix, place, [&](int r, int run, const Source* at) {
    if constexpr (kAlignedStates) {
      stored.rows[r][run] = ld_global<kReadsThrough>(reinterpret_cast<const Run<Source>*>(at));
    } else {
#pragma unroll
      for (int quad = 0; quad < kRunQuads; ++quad) {
        const Quad entries = Quad::of([&](int i) { return to_float(at[4 * quad + i]); });
        stored.rows[r][run].quads[quad] = PackedQuad<Source>::of(entries);
      }
    }
  });
}

DEVICE FetchedState fetch_state(const Params& params, const Place& place, const Sequence& seq) {
  FetchedState stored = {};
  if (!params.source || seq.source < 0) return stored;
  fetch_matrix(stored, params.source + params.source_strides(seq.source, place.head), place);
  return stored;
}

DEVICE State widen(const StoredState& stored) {
  State state;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) state.rows[r][quad] = stored.quad(r, quad).widen();
  }
  return state;
}

// Of the bits of 8 value rows of a 16-bit state.
DEVICE u32 sum_of_bits(const StoredState& stored) {
  u32 sum = 0;
#pragma unroll
  for (int index = 0; index < 2 * kQuads * kRows; ++index)
    sum += stored.quad(index / (2 * kQuads), index / 2 % kQuads).words[index % 2];
  if constexpr (8 / kRows * kLanesAcross >= 32) return __reduce_add_sync(kFullMask, sum);
  constexpr int kEightRowsOn = kAcrossStep == 1 ? 16 : 2;
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    if (distance != kEightRowsOn) sum += __shfl_xor_sync(kFullMask, sum, distance);
  return sum;
}

// The state that was resumed, decayed, for rounding. Loading it again costs less than holding it.
template <class T> struct Reloaded {
  u32 resumed_sum, pairs[kRows][kQuads][2];

  DEVICE Reloaded(const StoredState& stored, const TotalDecay& decayed) : resumed_sum(sum_of_bits(stored)) {
#pragma unroll
    for (int index = 0; index < 2 * kQuads; ++index) {
      const int quad = index / 2, half = index % 2;
      const u32 changes = decayed.changes<T>(quad, half);
#pragma unroll
      for (int r = 0; r < kRows; ++r) pairs[r][quad][half] = decayed_pair<T>(stored.quad(r, quad).words[half], changes);
    }
  }

  DEVICE u32 pair(int row, int quad, int half, u32) const { return pairs[row][quad][half]; }
};

constexpr bool kRoundsSnapshots = kSnapshots && kMayStall<Snapshot> && !kStochastic;

// A snapshot may overwrite the state that was resumed, so then its low bytes are held.
struct Held {
  u32 tails[kRows][kQuads] = {};  // a pair's are bytes `half` and 2 + `half`

  DEVICE explicit Held(const StoredState& stored) {
    if constexpr (kRoundsSnapshots) {
#pragma unroll
      for (int index = 0; index < kQuads * kRows; ++index) {
        const int row = index / kQuads, quad = index % kQuads;
        tails[row][quad] = __byte_perm(stored.quad(row, quad).words[0], stored.quad(row, quad).words[1], 0x6240);
      }
      const u32 total = sum_of_bits(stored);
      if (lane_across() == 0 && row_set() * kRows % 8 == 0) sum() = total;  // there is no register for it
      __syncwarp();
    }
  }

  static DEVICE u32& sum() { return step_memory().resumed_sums[row_set() * kRows / 8]; }
};

// Decay only shrinks an entry, so it resumed from the first value from `nearest` on that has its low byte. One in 256
// of the entries that moved is then dithered too.
template <class T> struct Rebuilt {
  const Held& held;
  const TotalDecay& decayed;
  u32 resumed_sum = Held::sum();

  DEVICE u32 pair(int row, int quad, int half, u32 nearest) const {
    const auto with_tails = [&](u32 heads) {
      return __byte_perm(heads, held.tails[row][quad], half ? 0x3715 : 0x3614);
    };
    const u32 resumed = with_tails(nearest + (~with_tails(nearest) & 0x00ff00ff));
    return decayed_pair<T>(resumed, decayed.changes<T>(quad, half));
  }
};

template <class T, class Round> DEVICE void store_columns(const State& state, T* matrix, const Place& place,
                                                          Round round) {
  for_each_quad(matrix, place, [&](int quad, T* at) {
    PackedQuad<T> rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      rows[r] = round(state.rows[r][quad], r, quad, first_entry(place) + run_offset(r, quad));
#pragma unroll
    for (int i = 0; i < 4; ++i, at += kValueDim) {
      const Packed<T, kRows> column = transposed(rows, i);
      if constexpr (kAlignedStates) *reinterpret_cast<Packed<T, kRows>*>(at) = column;
#pragma unroll
      for (int r = 0; !kAlignedStates && r < kRows; ++r) at[r] = from_float<T>(column.widen().at[r]);
    }
  });
}

template <class T, class Round> DEVICE void store_matrix(const State& state, T* matrix, const Place& place,
                                                         Round round) {
  if constexpr (kKeyMajor) return store_columns(state, matrix, place, round);
  for_each_run(matrix, place, [&](int r, int run, T* at) {
    Run<T> packed;
#pragma unroll
    for (int quad = 0, held = run * kRunQuads; quad < kRunQuads; ++quad, ++held)
      packed.quads[quad] = round(state.rows[r][held], r, held, first_entry(place) + run_offset(r, run) + 4 * quad);
    if constexpr (kAlignedStates) {
      *reinterpret_cast<Run<T>*>(at) = packed;
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kRunQuads; ++i) at[i] = from_float<T>(packed.quads[i / 4].widen().at[i % 4]);
    }
  });
}

// `latest` is the last token that the state includes. If that decays a head by several units in the last place,
// rounding to nearest keeps the decay.
template <class T, class Resume>
DEVICE void store_rounded(const State& state, T* matrix, const Params& params, const Place& place, u32 store,
                          const Latest& latest, Resume resume) {
  if constexpr (kStochastic && !kSame<T, f32>) {
    return store_matrix(state, matrix, place, Seeded<T>(*params.rounding_seed, place.head, store));
  } else if constexpr (kMayStall<T>) {
    if (kChannelDecay || !forgets_fast(latest.decay.cells[0].at[0])) {
      const auto& resumed = resume();
      return store_matrix(state, matrix, place, Unstalled<T, decltype(resume())>(resumed, latest.key.own()));
    }
  }
  store_matrix(state, matrix, place, ToNearest<T>());
}

DEVICE void store_state(const State& state, const Latest& latest, const TotalDecay& decayed, const Params& params,
                        const Place& place, const Sequence& seq) {
  if (seq.target < 0) return;
  Target* matrix = params.target + params.target_strides(seq.target, place.head);
  const auto reload = [&] { return Reloaded<Target>(fetch_state(params, place, seq), decayed); };
  store_rounded(state, matrix, params, place, kOwnState, latest, reload);
}

DEVICE void store_snapshot(const State& state, const Held& resumed, const TotalDecay& decayed, Token& token,
                           const Params& params, const Place& place, int t) {
  const SnapshotIndex& saved = token.snapshot;
  if (!kSnapshots || saved.slot < 0) return;
  const u64 head = params.snapshots_strides(params.staged ? place.sequence : saved.slot, place.head);
  Snapshot* matrix = params.snapshots + head + u64(u32(saved.column)) * params.snapshots_strides.column;
  const auto rebuild = [&] { return Rebuilt<Snapshot>{resumed, decayed}; };
  store_rounded(state, matrix, params, place, t, {token.key(), token.decay}, rebuild);
}
