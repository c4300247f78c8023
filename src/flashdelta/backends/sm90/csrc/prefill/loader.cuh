// The loader role: one thread that claims jobs, streams their chunks into the ring and their output back out. It runs
// ahead across jobs, so the next job's chunks are prepared while the scan finishes this one.
#pragma once

#include "stage.cuh"
#include "state.cuh"

class Loader {
 public:
  DEVICE Loader(const Maps& maps, const Params& params, Shared& shared)
      : maps_(maps), params_(params), shared_(shared) {}

  DEVICE void run() {
    // The longest jobs are listed first, so claiming them in order balances the card. An empty job follows the last,
    // and its `token` counts the jobs claimed.
    int* claimed = &params_.jobs[params_.job_count].token;
    for (int index = blockIdx.x; index < params_.job_count; index = gridDim.x + atomicAdd(claimed, 1)) {
      Job job = params_.jobs[index];
      if (job.kind == kEmpty) continue;
      const Source* source = source_of(params_, job);
      if (kAlignedStates && source) cp_async_bulk_prefetch_l2(source, kKeyDim * kValueDim * sizeof(Source));
      const int key_head = job.head / params_.group;
      do {
        post(job, key_head);
        job.advance();
      } while (job.remaining > 0);
    }
#pragma unroll 1
    for (int warp = 0; warp < kPrepareWarps; ++warp) post({kEmpty}, 0);
#pragma unroll 1
    for (int stage = kPrepareWarps; stage < kStages; ++stage, stage_.advance()) reclaim();
    cp_async_bulk_commit_and_wait();
  }

 private:
  // Waits for the scan to finish with a stage, and sends off the output that it left there.
  DEVICE void reclaim() {
    mbarrier_wait(shared_.released[stage_.index], stage_.parity ^ 1);
    const Job done = shared_.infos[stage_.index].job;
    if (!done.has_boxed_output()) return;
#pragma unroll
    for (int channel = 0; channel < kValueDim; channel += ValueTile::kBoxChannels)
      cp_async_bulk_tensor_store(ValueTile::at(shared_.tiles[stage_.index], 0, channel), maps_.out, done.token,
                                 done.head, channel);
  }

  DEVICE void post(const Job& job, int key_head) {
    reclaim();
    shared_.infos[stage_.index].job = job;
    MBarrier& loaded = shared_.loaded[loaded_.index];
    if (job.remaining > 0) {
      // A box outside its tensor arrives as zeros and costs no memory traffic.
      const int query_token = job.has_output() ? job.token : -kChunk;
      const int value_token = job.has_values() ? job.token : -kChunk;
      mbarrier_arrive_expect_tx(loaded, sizeof(Tiles));
      load<KeyTile>(maps_.k, job.token, key_head);
      load<GateTile>(maps_.g, job.token, job.head);
      load<EraseTile>(maps_.beta, job.token, job.head);
      load<QueryTile>(maps_.q, query_token, key_head);
      load<WriteTile>(maps_.w, value_token, job.head);
      cp_async_bulk_commit_and_wait();
      load<ValueTile>(maps_.v, value_token, job.head);
    } else {
      mbarrier_arrive(loaded);
    }
    stage_.advance(), loaded_.advance();
  }

  template <class Tile> DEVICE void load(const TensorMap& map, int token, int head) {
    if constexpr (Tile::kBytes > 0) {
      Tiles& tiles = shared_.tiles[stage_.index];
#pragma unroll
      for (int channel = 0; channel < Tile::kChannels; channel += Tile::kBoxChannels)
        cp_async_bulk_tensor_load(Tile::at(tiles, 0, channel), map, token, head, channel,
                                  shared_.loaded[loaded_.index]);
    }
  }

  const Maps& maps_;
  const Params& params_;
  Shared& shared_;
  PipelineState<kStages> stage_;
  PipelineState<kLoadedBarriers> loaded_;
};
