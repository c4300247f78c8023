// The Hopper step: convolution, norms, gates, recurrence, snapshots or journal, and gated norm, in one launch.
//
// A block holds some rows of one head's state in registers. Blocks that share something which the step overwrites form
// a cluster: a head's blocks share its journal and its norm, and a key head's share its convolution history. Each
// reads all that it needs, then the cluster meets at a barrier, and only after that does any block write.
#include "step/journal.cuh"
#include "step/norm.cuh"
#include "step/recurrence.cuh"
#include "step/tokens.cuh"

extern "C" __global__ void __launch_bounds__(32 * kWarps, kResidentBlocks) fused_step(const __grid_constant__ Params params) {
  Shared& shared = static_shared_memory<Shared>();
  const Place place(params);
  if (kNorm && kShares > 1 && threadIdx.x == 0) initialize(shared.outputs_landed, 1), publish_barriers();
  follow_previous_kernel();

  const Row row = locate(params, place);
  const StoredState stored = fetch_state(params, place, row);
  zero_padding(params, place, row);
  if (!row.live && row.target < 0) return;

  u64 path = row.path;
  int records = fetch_records(params, place, row, shared, path);
  Batch batch = {0, min(row.length, kBatch)};
  stage_tokens(params, place, row, shared, batch);
  activate_records(place, shared, records);
  __syncthreads();

  State state = widen(stored);
  while (kJournal && path) {
    fold(state, place, shared, records);
    __syncthreads();
    records = fetch_records(params, place, row, shared, path);
    activate_records(place, shared, records);
    __syncthreads();
  }
  if (kClustered) meet_cluster();
  write_marks(params, place, row);
  fold(state, place, shared, records);
  if (kVerify) store_state(state, params, place, row);

  for (int lap = 0;; ++lap) {
    save_inputs(params, place, row, shared, batch);
    write_records(params, place, row, shared, batch);
    run_tokens(state, params, place, row, shared, batch);
    const int next = batch.first + batch.count;
    if (!kVerify && next == row.length) store_state(state, params, place, row);
    finish_norm(params, place, row, shared, batch, lap);
    if (kOneToken || next == row.length) return;

    __syncthreads();
    batch = {next, min(row.length - next, kBatch)};
    stage_tokens(params, place, row, shared, batch);
    __syncthreads();
    if (kNorm && kShares > 1) meet_cluster();  // the last batch's outputs have been read
  }
}
