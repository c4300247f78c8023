// The step: convolution, norms, gates, recurrence, snapshots or records, and gated norm, in one launch.
//
// A CTA holds some rows of one head's state in registers. A head's CTAs have its cursor and its norm in common, and a
// key head's have its convolution history. Each CTA first reads all that it needs, and nothing that they share is
// written until all have. They learn that from a cluster's barrier, or else as `step/meeting.cuh` describes.
//
// At small batches the time is a chain of round trips to memory, so every load is issued as early as it can be.
#include "step/blocks.cuh"
#include "step/history.cuh"
#include "step/prefetch.cuh"
#include "step/sharing.cuh"
#include "step/through.cuh"
#include "step/tokens.cuh"

// Runs first, where there are too many sequences for each CTA to read the offsets of all the earlier ones.
extern "C" __global__ void __launch_bounds__(1024, 1) step_claims(const __grid_constant__ Params params) {
  if constexpr (kClaims && kHas<Offset>) {
    struct Ends { int by_warp[2][32]; }& ends = static_shared_memory<Ends>();
    follow_previous_kernel();
    for (int base = 0, claimed = 0; base <= params.sequences; base += 1024) {
      const int sequence = base + threadIdx.x;
      const Offsets own = offsets_of(params, sequence);
      const int first = running_max(own.end, claimed, ends.by_warp[base / 1024 % 2], threadIdx.x / 32);
      if (sequence <= params.sequences) params.claims[sequence] = {first, own.start, kOwn};
    }
  }
}

// Loads a live sequence's window, follows its cursor, starts its first tile of records on their way, and leaves a plan.
//
// Which drafts a window has is the cursor's to say. A warp that fetches no records does not wait for that: it takes
// them for a chain, and loads again if they were not.
DEVICE void load_past(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                      const GivenCursor& given, int accepted) {
  constexpr bool kWindowHasDrafts = kConv && kJournal && kHas<Accepted>;
  constexpr bool kGuesses = kWindowHasDrafts && kVerify && kWarps == 8;
  const bool convolves = kConv && place.warp < 3;
  u64 drafts = 0, guess = 0;
  if (kRecords && (record_warp(place) >= 0 || kWindowHasDrafts)) {
    const Marks marks = fetch_marks(params, place, seq, accepted);
    if (kGuesses && has_lineage(params, accepted)) guess = low_bits(accepted);
    if (kGuesses && convolves) load_window(params, place, seq, shared, guess);
    const Cursor cursor = find_cursor(params, place, seq, given, marks, accepted);
    Path rest = cursor.path;
    const u32 present = fetch_records(params, place, shared, rest);
    make_plan(params, place, seq, given, marks, cursor, present, rest, shared.plan);
    drafts = cursor.accepted;
  }
  if (convolves && !(kGuesses && drafts == guess)) load_window(params, place, seq, shared, drafts);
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

// Stores what needs no state.
DEVICE void save_tile(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                      const TokenTile& tile, bool is_last) {
  save_inputs(params, place, seq, shared, tile, is_last);
  write_records(params, place, seq, shared, tile);
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, resident_warps() / kWarps)
    fused_step(const __grid_constant__ Params params) {
  Shared& shared = step_memory();
  const Place place(params);
  if (place.sequence >= params.first_spare_sequence) {  // tested before the wait, which hides it from the others
    follow_previous_kernel();
    return find_shared_slots(params, place);
  }
  if (kSendsOutputs && threadIdx.x == 0) mbarrier_init(shared.outputs_landed, 1), fence_mbarrier_init();
  prefetch_early(params, place);
  follow_previous_kernel();
  if (kClaims && params.claims[place.sequence].route != params.route) return;

  const Indices indices = fetch_indices(params, place);
  const int upcoming = upcoming_slot(params, place);
  const GivenCursor given = fetch_given_cursor(params, place);
  const Span span = span_of(params, place.sequence);
  // The sequence has not been checked yet.
  const int length =
      span.in_range && (!kTree || span.end - span.start <= params.longest_sequence) ? span.end - span.start : 0;
  const bool has_bad_parents = kTree && plan_tree(params, place, shared.tree, length);
  TokenTile tile = {span.start, 0, kOneToken ? 1 : min(length, kTileTokens)};
  const TokenLoads loads = kCommit ? TokenLoads{} : fetch_tokens(params, place, shared, tile);
  const Sequence located = locate(params, place, indices, span, has_bad_parents);
  // A warp's loads of a [K, V] state are scattered, and device memory is faster when it is read in order.
  if ((kStateLast || kKeyMajor) && !kRecords && is_prefetcher()) prefetch_state(params, place, located.source);
  FetchedState stored = kStateLast ? FetchedState{} : fetch_state(params, place, located);
  if (located.faults && place.head == 0 && threadIdx.x == 0) report(params, located.faults, place.sequence);
  if (!located.live || located.first < located.start) {
    zero_padding(params, place, located);
    if (!located.live && (kOneToken || kRecords || located.target < 0)) return cp_async_wait_all();
  }
  if (!kOneToken && !located.live) tile.count = 0;
  open_meetings(params, place);
  place_unnormed(params, place, located, shared);

  if (is_prefetcher()) {
    prefetch_marks(params, place, upcoming);
    if (kBlocked) shared.upcoming_slot = upcoming;
  }
  load_past(params, place, located, shared, given, indices.count());
  if (!kCommit)
    activate_tokens<kStateLast ? 4 / kLaneQuads : 1 + kHasSpareRegisters>(params, place, located, shared, tile, loads);
  if (kStateLast) stored = fetch_state(params, place, located);
  __syncthreads();

  const Held resumed(stored);
  finish_reading(params, place, shared);
  const Sequence& seq = planned(located);
  if (may_read_through(shared.plan)) {
    tile = {seq.start, 0, 1};
    if constexpr (kReadsThrough) read_through(widen(stored), params, planned(place), seq, shared, tile);
    write_marks(params, planned(place), seq, shared);
    save_tile(params, planned(place), seq, shared, tile, true);
    return finish_norm(params, planned(place), seq, shared, tile, 0, true);
  }
  if constexpr (kBlocked) {  // while the state may still be on its way
    save_tile(params, planned(place), seq, shared, planned(tile, 0), false);
    relate_tokens(place, shared, planned(tile, 0));
  }
  if (kTree && kRecords) scheduling_barrier();
  State state = widen(stored);
  TotalDecay decayed;
  Record* folded = shared.records;
  if constexpr (kReadsRecords) folded = &fold_path(state, decayed, params, place, shared);
  else if (kBlocked) __syncthreads();
  if (kBlocked && is_prefetcher()) prefetch_state(params, planned(place), shared.upcoming_slot);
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
    if (!kMeetsOnce && (!kBlocked || index > 0)) save_tile(params, planned(place), seq, shared, tile, is_last);
    finish_norm(params, planned(place), seq, shared, tile, index, is_last);
    if (kMeetsOnce) save_tile(params, planned(place), seq, shared, tile, is_last);
    if (is_last) return;

    if constexpr (kBlocked) apply_blocks(state, place, shared);
    if (kConv && !kTree) __syncthreads(), slide_window(place, shared);
    __syncthreads();
    const int next = tile.first + kTileTokens;
    tile = {tile.token + kTileTokens, next, min(seq.length - next, kTileTokens)}, ++index;
    activate_tokens<1 + kHasSpareRegisters>(params, planned(place), seq, shared, tile,
                                            fetch_tokens(params, planned(place), shared, tile));
    __syncthreads();
    if constexpr (kBlocked) relate_tokens(place, shared, planned(tile, index)), __syncthreads();
    if (kSendsOutputs) barrier_cluster_sync();  // the previous tile's outputs have been read
  }
}
