// The Hopper step: convolution, norms, gates, recurrence, snapshots or journal, and gated norm, in one launch.
//
// A block holds some rows of one head's state in registers. Blocks that share something which the step overwrites form
// a cluster: a head's blocks share its journal and its norm, and a key head's share its convolution history. Each
// reads all that it needs, then the cluster meets at a barrier, and only after that does any block write.
//
// At small batches the time is a chain of round trips to memory, so every load is issued as early as it can be.
#include "step/recurrence.cuh"
#include "step/sharing.cuh"
#include "step/tokens.cuh"

extern "C" __global__ void __launch_bounds__(32 * kWarps, kResidentBlocks)
    fused_step(const __grid_constant__ Params params) {
  Shared& shared = static_shared_memory<Shared>();
  const Place place(params);
  if (kSendsOutputs && threadIdx.x == 0) mbarrier_init(shared.outputs_landed, 1), fence_mbarrier_init();
  guess_state(params, place);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (place.row >= params.first_spare_row) return find_shared_slots(params, place);

  const Indices indices = fetch_indices(params, place);
  const Span span = span_of(params, place.row);
  Batch batch = {span.start, 0, kOneToken ? 1 : span.in_range ? min(span.end - span.start, kBatch) : 0};
  const Fetched fetched = fetch_tokens(params, place, shared, batch);
  const Row row = locate(params, place, indices, span);
  const StoredState stored = fetch_state(params, place, row);
  if (row.faults && place.head == 0 && threadIdx.x == 0) report(params, row.faults, place.row);
  if (!row.live || row.first < row.start) {
    zero_padding(params, place, row);
    if (!row.live && (kOneToken || row.target < 0)) return cp_async_wait_all();
  }
  if (!kOneToken && !row.live) batch.count = 0;

  u64 path = row.path;
  int records = fetch_records(params, place, row, shared, path);
  activate_tokens(params, place, row, shared, batch, fetched);
  activate_records(place, shared, records);
  bool has_more = meet_block(path);

  State state = widen(stored);
  const Resumed resumed = kReloads ? Resumed{} : remember(stored);
  for (;;) {
    if (kClustered && !has_more) barrier_cluster_sync();
    fold(state, place, shared, records);
    if (!has_more) break;
    __syncthreads();
    records = fetch_records(params, place, row, shared, path);
    activate_records(place, shared, records);
    has_more = meet_block(path);
  }
  KeyCells<>& folded_key = shared.records[max(records, 1) - 1].key;
  if (kVerify && kJournal) store_state(state, resumed, folded_key, params, place, row);
  write_marks(params, place, row);

  for (int lap = 0;; ++lap) {
    const bool is_last = kOneToken || batch.first + batch.count == row.length;
    run_tokens(state, resumed, params, place, row, shared, batch);
    KeyCells<>& key = batch.count ? shared.tokens[batch.count - 1].key() : folded_key;
    if (!kVerify && is_last) store_state(state, resumed, key, params, place, row);
    save_inputs(params, place, row, shared, batch, is_last);
    write_records(params, place, row, shared, batch);
    finish_norm(params, place, row, shared, batch, lap);
    if (is_last) return;

    slide_window(place, shared);
    __syncthreads();
    batch = {batch.token + kBatch, batch.first + kBatch, min(row.length - batch.first - kBatch, kBatch)};
    activate_tokens<false>(params, place, row, shared, batch, fetch_tokens(params, place, shared, batch));
    __syncthreads();
    if (kSendsOutputs) barrier_cluster_sync();  // the last batch's outputs have been read
  }
}
