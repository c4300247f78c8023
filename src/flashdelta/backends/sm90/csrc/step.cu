// The Hopper step: convolution, norms, gates, recurrence, snapshots or journal, and gated norm, in one launch.
//
// A CTA holds some rows of one head's state in registers. CTAs that read something which the step overwrites form a
// cluster: a head's CTAs have its journal and its norm in common, and a key head's have its convolution history. Each
// CTA first reads all that it needs, and writes only after the cluster's barrier.
//
// At small batches the time is a chain of round trips to memory, so every load is issued as early as it can be.
#include "step/recurrence.cuh"
#include "step/sharing.cuh"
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

extern "C" __global__ void __launch_bounds__(32 * kWarps, kResidentCtas)
    fused_step(const __grid_constant__ Params params) {
  Shared& shared = static_shared_memory<Shared>();
  const Place place(params);
  if (place.sequence >= params.first_spare_sequence) {  // tested before the wait, which hides it from the others
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    return find_shared_slots(params, place);
  }
  if (kSendsOutputs && threadIdx.x == 0) mbarrier_init(shared.outputs_landed, 1), fence_mbarrier_init();
  prefetch_state(params, place);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (kClaims && params.claims[place.sequence].route != params.route) return;

  const Indices indices = fetch_indices(params, place);
  const Span span = span_of(params, place.sequence);
  TokenTile tile = {span.start, 0, kOneToken ? 1 : span.in_range ? min(span.end - span.start, kTileTokens) : 0};
  const TokenLoads loads = kCommit ? TokenLoads{} : fetch_tokens(params, place, shared, tile);
  const Sequence seq = locate(params, place, indices, span);
  const StoredState stored = fetch_state(params, place, seq);
  if (seq.faults && place.head == 0 && threadIdx.x == 0) report(params, seq.faults, place.sequence);
  if (!seq.live || seq.first < seq.start) {
    zero_padding(params, place, seq);
    if (!seq.live && (kOneToken || seq.target < 0)) return cp_async_wait_all();
  }
  if (!kOneToken && !seq.live) tile.count = 0;

  u64 path = seq.path;
  int records = fetch_records(params, place, seq, shared, path);
  if (kConv && place.warp < 3) load_window(params, place, seq, shared);
  if (!kCommit) activate_tokens(params, place, seq, shared, tile, loads);
  activate_records(place, shared, records);
  bool has_more = sync_has_records(path);

  State state = widen(stored);
  const Held resumed(stored);
  TotalDecay decayed;
  for (;;) {
    if (kClustered && !has_more) barrier_cluster_sync();
    fold(state, decayed, place, shared, records);
    if (!has_more) break;
    __syncthreads();
    records = fetch_records(params, place, seq, shared, path);
    activate_records(place, shared, records);
    has_more = sync_has_records(path);
  }
  Record& folded = shared.records[max(records, 1) - 1];
  if (kVerify && kJournal) store_state(state, {folded.key, folded.decay}, decayed, params, place, seq);
  write_marks(params, place, seq);
  if (kCommit) return save_inputs(params, place, seq, shared, {}, true);

  for (int tile_index = 0;; ++tile_index) {
    const bool is_last = kOneToken || tile.first + tile.count == seq.length;
    run_tokens(state, decayed, resumed, params, place, seq, shared, tile);
    Token& token = shared.tokens[max(tile.count, 1) - 1];
    const Latest latest = {tile.count ? token.key() : folded.key, tile.count ? token.decay : folded.decay};
    if (!kVerify && is_last) store_state(state, latest, decayed, params, place, seq);
    save_inputs(params, place, seq, shared, tile, is_last);
    write_records(params, place, seq, shared, tile);
    finish_norm(params, place, seq, shared, tile, tile_index);
    if (is_last) return;

    slide_window(place, shared);
    __syncthreads();
    tile = {tile.token + kTileTokens, tile.first + kTileTokens,
            min(seq.length - tile.first - kTileTokens, kTileTokens)};
    activate_tokens(params, place, seq, shared, tile, fetch_tokens(params, place, shared, tile));
    __syncthreads();
    if (kSendsOutputs) barrier_cluster_sync();  // the previous tile's outputs have been read
  }
}
