// The Hopper step: convolution, norms, gates, recurrence, snapshots or records, and gated norm, in one launch.
//
// A CTA holds some rows of one head's state in registers. CTAs that read something which the step overwrites form a
// cluster: a head's CTAs have its cursor and its norm in common, and a key head's have its convolution history. Each
// CTA first reads all that it needs, and writes only after the cluster's barrier.
//
// At small batches the time is a chain of round trips to memory, so every load is issued as early as it can be.
#include "step/blocks.cuh"
#include "step/sharing.cuh"
#include "step/through.cuh"
#include "step/tokens.cuh"

// Runs first, where there are too many sequences for each CTA to read the offsets of all the earlier ones.
extern "C" __global__ void __launch_bounds__(1024, 1) step_claims(const __grid_constant__ Params params) {
  if constexpr (kClaims && kHas<Offset>) {
    struct Ends { int by_warp[2][32]; }& ends = static_shared_memory<Ends>();
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    for (int base = 0, claimed = 0; base <= params.sequences; base += 1024) {
      const int sequence = base + threadIdx.x;
      const Offsets own = offsets_of(params, sequence);
      const int first = running_max(own.end, claimed, ends.by_warp[base / 1024 % 2], threadIdx.x / 32);
      if (sequence <= params.sequences) params.claims[sequence] = {first, own.start, kOwn};
    }
  }
}

// Follows a live sequence's cursor, starts its first tile of records on their way, and leaves a plan. It returns the
// drafts that are accepted, to the warps that convolve.
DEVICE u64 open_ring(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                     const GivenCursor& given, int accepted) {
  if (record_warp(place) < 0 && !(kConv && kJournal && kHas<Accepted>)) return 0;
  const Marks marks = fetch_marks(params, place, seq, accepted);
  const Cursor cursor = find_cursor(params, place, seq, given, marks, accepted);
  Path rest = cursor.path;
  const u32 present = fetch_records(params, place, shared, rest);
  make_plan(params, place, seq, given, marks, cursor, present, rest, shared.plan);
  return cursor.accepted;
}

// Takes the state through the pending records, of which the first tile is on its way. Returns the last of them.
DEVICE Record& fold_path(State& state, TotalDecay& decayed, const Params& params, const Place& place, Shared& shared) {
  u32 present = shared.plan.present;
  for (u64 done = 0;;) {
    activate_records(place, shared, present);
    __syncthreads();
    if (kChannelDecay) weigh_keys(shared, present), __syncthreads();
    fold(state, decayed, place, shared, present);
    Path rest = shared.plan.rest;  // read each time, so that no address is held in registers for a rare next tile
    const u64 whole = rest.records;
    if (!kManyTiles || !(rest.records ^= done)) return shared.records[last_record(present)];
    __syncthreads();
    present = fetch_records(params, planned(place), shared, rest);
    done = whole ^ rest.records;
  }
}

DEVICE void finish_tile(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                        const TokenTile& tile, int tile_index, bool is_last) {
  save_inputs(params, place, seq, shared, tile, is_last);
  write_records(params, place, seq, shared, tile);
  finish_norm(params, place, seq, shared, tile, tile_index);
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, kResidentCtas)
    fused_step(const __grid_constant__ Params params) {
  Shared& shared = step_memory();
  const Place place(params);
  if (place.sequence >= params.first_spare_sequence) {  // tested before the wait, which hides it from the others
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    return find_shared_slots(params, place);
  }
  if (kSendsOutputs && threadIdx.x == 0) mbarrier_init(shared.outputs_landed, 1), fence_mbarrier_init();
  prefetch_state(params, place);
  if (place.sequence < params.wave_sequences) prefetch_marks(params, place, place.sequence);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (kClaims && params.claims[place.sequence].route != params.route) return;

  const Indices indices = fetch_indices(params, place);
  const GivenCursor given = fetch_given_cursor(params, place);
  const Span span = span_of(params, place.sequence);
  // The sequence has not been checked yet.
  const int length =
      span.in_range && (!kTree || span.end - span.start <= params.longest_sequence) ? span.end - span.start : 0;
  const bool has_bad_parents = kTree && plan_tree(params, place, shared.tree, length);
  TokenTile tile = {span.start, 0, kOneToken ? 1 : min(length, kTileTokens)};
  const TokenLoads loads = kCommit ? TokenLoads{} : fetch_tokens(params, place, shared, tile);
  const Sequence located = locate(params, place, indices, span, has_bad_parents);
  // Loads that stay in flight share one scoreboard, so whatever waits for one waits for the state too. Where half the
  // warps have no tokens, theirs keep the memory busy, and the others finish with their tokens first.
  constexpr bool kStateLast = kRecords && kWarps == 8;
  StoredState stored = kStateLast ? StoredState{} : fetch_state(params, place, located);
  if (located.faults && place.head == 0 && threadIdx.x == 0) report(params, located.faults, place.sequence);
  if (!located.live || located.first < located.start) {
    zero_padding(params, place, located);
    if (!located.live && (kOneToken || kRecords || located.target < 0)) return cp_async_wait_all();
  }
  if (!kOneToken && !located.live) tile.count = 0;

  prefetch_marks(params, place, place.sequence + params.wave_sequences);
  const u64 accepted = kRecords ? open_ring(params, place, located, shared, given, indices.count()) : 0;
  if (kConv && place.warp < 3) load_window(params, place, located, shared, accepted);
  if (!kCommit) activate_tokens(params, place, located, shared, tile, loads);
  if (kStateLast) stored = fetch_state(params, place, located);
  __syncthreads();

  const Held resumed(stored);
  if (kClustered) barrier_cluster_sync();
  const Sequence& seq = planned(located);
  if (may_read_through(shared.plan)) {
    tile = {seq.start, 0, 1};
    if constexpr (kReadsThrough) read_through(widen(stored), params, planned(place), seq, shared, tile);
    write_marks(params, planned(place), seq, shared);
    return finish_tile(params, planned(place), seq, shared, tile, 0, true);
  }
  if constexpr (kBlocked) relate_tokens(place, shared, planned(tile, 0));
  State state = widen(stored);
  TotalDecay decayed;
  Record* folded = shared.records;
  if constexpr (kReadsRecords) folded = &fold_path(state, decayed, params, place, shared);
  else if (kBlocked) __syncthreads();
  if (kVerify && kReadsRecords) store_state(state, {folded->key, folded->decay}, decayed, params, planned(place), seq);
  write_marks(params, planned(place), seq, shared);
  if (kCommit) return save_inputs(params, planned(place), seq, shared, {}, true);

  Forks forks;
  for (int index = 0;;) {
    if constexpr (kBlocked) run_blocks(state, params, planned(place), seq, shared, planned(tile, index));
    else run_tokens(state, decayed, resumed, forks, params, planned(place), seq, shared, planned(tile, index));
    tile = planned(tile, index);
    const bool is_last = kOneTile || tile.first + tile.count == seq.length;
    Token& token = shared.tokens[max(tile.count, 1) - 1];
    const Latest latest = {tile.count ? token.key() : folded->key, tile.count ? token.decay : folded->decay};
    if (!kVerify && is_last) store_state(state, latest, decayed, params, planned(place), seq);
    finish_tile(params, planned(place), seq, shared, tile, index, is_last);
    if (is_last) return;

    if constexpr (kBlocked) apply_blocks(state, place, shared);
    slide_window(place, shared);
    __syncthreads();
    const int next = tile.first + kTileTokens;
    tile = {tile.token + kTileTokens, next, min(seq.length - next, kTileTokens)}, ++index;
    activate_tokens(params, planned(place), seq, shared, tile, fetch_tokens(params, planned(place), shared, tile));
    __syncthreads();
    if constexpr (kBlocked) relate_tokens(place, shared, planned(tile, index)), __syncthreads();
    if (kSendsOutputs) barrier_cluster_sync();  // the previous tile's outputs have been read
  }
}
