// The Hopper step: convolution, norms, gates, recurrence, snapshots or journal, and gated norm, in one launch.
//
// A block holds some rows of one head's state in registers. Blocks that share something which the step overwrites form
// a cluster: a head's blocks share its journal and its norm, and a key head's share its convolution history. Each
// reads all that it needs, then the cluster meets at a barrier, and only after that does any block write.
//
// At small batches the time is a chain of round trips to memory, so every load is issued as early as it can be.
#include "step/recurrence.cuh"
#include "step/tokens.cuh"

extern "C" __global__ void __launch_bounds__(32 * kWarps, kResidentBlocks)
    fused_step(const __grid_constant__ Params params) {
  Shared& shared = static_shared_memory<Shared>();
  const Place place(params);
  if (kSendsOutputs && threadIdx.x == 0) initialize(shared.outputs_landed, 1), publish_barriers();
  guess_state(params, place);
  follow_previous_kernel();

  const Indices indices = fetch_indices(params, place);
  const Span span = span_of(params, place.row);
  Batch batch = {span.start, 0, kOneToken ? 1 : span.valid ? min(span.end - span.start, kBatch) : 0};
  const Fetched fetched = fetch_tokens(params, place, shared, batch);
  const Row row = locate(params, place, indices, span);
  const StoredState stored = fetch_state(params, place, row);
  if (!row.live || row.first < row.start) {
    zero_padding(params, place, row);
    if (!row.live && (kOneToken || row.target < 0)) return await_copies();
  }
  if (!kOneToken && !row.live) batch.count = 0;

  u64 path = row.path;
  int records = fetch_records(params, place, row, shared, path);
  activate_tokens(params, place, row, shared, batch, fetched);
  activate_records(place, shared, records);
  __syncthreads();

  State state = widen(stored);
  for (;;) {
    if (kClustered && !path) meet_cluster();
    fold(state, place, shared, records);
    if (!kJournal || !path) break;
    __syncthreads();
    records = fetch_records(params, place, row, shared, path);
    activate_records(place, shared, records);
    __syncthreads();
  }
  if (kVerify && kJournal) store_state(state, params, place, row);
  write_marks(params, place, row);

  for (int lap = 0;; ++lap) {
    const bool is_last = kOneToken || batch.first + batch.count == row.length;
    run_tokens(state, params, place, row, shared, batch);
    if (!kVerify && is_last) store_state(state, params, place, row);
    save_inputs(params, place, row, shared, batch, is_last);
    write_records(params, place, row, shared, batch);
    finish_norm(params, place, shared, batch, lap);
    if (is_last) return;

    slide_window(place, shared);
    __syncthreads();
    batch = {batch.token + kBatch, batch.first + kBatch, min(row.length - batch.first - kBatch, kBatch)};
    activate_tokens<false>(params, place, row, shared, batch, fetch_tokens(params, place, shared, batch));
    __syncthreads();
    if (kSendsOutputs) meet_cluster();  // the last batch's outputs have been read
  }
}
