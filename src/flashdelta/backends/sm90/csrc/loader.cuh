// The loader role: one thread that claims jobs and streams their chunks into the ring. It runs ahead across jobs, so
// the next job's chunks are prepared while the scan finishes this one.
#pragma once

#include "stage.cuh"
#include "state.cuh"

class Loader {
 public:
  DEVICE Loader(const Maps& maps, const Params& params, Shared& shared) : maps_(maps), params_(params), shared_(shared) {}

  DEVICE void run() {
    // The table lists the longest pieces first, so claiming them in order balances the card.
    for (int index = blockIdx.x; index < params_.jobs; index = gridDim.x + atomicAdd(params_.pieces + kCounterField, 1)) {
      const int* piece = params_.pieces + index / params_.heads * kPieceFields;
      Job job = {piece[0], piece[1], piece[2], index % params_.heads, piece[3], piece[4]};
      if (job.kind == kEmpty) continue;
      const Source* source = source_of(params_, job);
      if (kAlignedStates && source) prefetch_to_l2(source, kDim * kDim * sizeof(Source));
      const int key_head = job.head / params_.group;
      do {
        post(job, key_head);
        job.token += kChunk, job.remaining -= kChunk;
      } while (job.remaining > 0);
    }
#pragma unroll 1
    for (int warp = 0; warp < kPrepareWarps; ++warp) post({kEmpty}, 0);
  }

 private:
  DEVICE void post(const Job& job, int key_head) {
    wait(shared_.released[stage_.index], stage_.parity ^ 1);
    shared_.records[stage_.index].job = job;
    Barrier& loaded = shared_.loaded[loaded_.index];
    if (job.remaining > 0) {
      // A box outside its tensor arrives as zeros and costs no memory traffic.
      const int query_token = job.has_output() ? job.token : -kChunk, value_token = job.has_values() ? job.token : -kChunk;
      arrive_expecting(loaded, sizeof(Tiles));
      load<KeyTile>(maps_.k, job.token, key_head);
      load<GateTile>(maps_.g, job.token, job.head);
      load<EraseTile>(maps_.beta, job.token, job.head);
      load<QueryTile>(maps_.q, query_token, key_head);
      load<ValueTile>(maps_.v, value_token, job.head);
      load<WriteTile>(maps_.w, value_token, job.head);
    } else {
      arrive(loaded);
    }
    stage_.advance(), loaded_.advance();
  }

  template <class Tile> DEVICE void load(const TensorMap& map, int token, int head) {
    if constexpr (Tile::kBytes > 0) {
#pragma unroll
      for (int channel = 0; channel < kDim; channel += Tile::kBoxChannels)
        load_box(Tile::at(shared_.tiles[stage_.index], 0, channel), map, token, head, channel, shared_.loaded[loaded_.index]);
    }
  }

  const Maps& maps_;
  const Params& params_;
  Shared& shared_;
  Cursor<kStages> stage_;
  Cursor<kLoadedBarriers> loaded_;
};
