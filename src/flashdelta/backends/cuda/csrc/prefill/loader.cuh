// The loader role: one warp that claims jobs, streams their chunks into the rings and their output back out. It runs
// ahead across jobs, so the next job's chunks are prepared while the scan finishes this one.
#pragma once

#include "forgetting.cuh"
#include "locate.cuh"
#include "output.cuh"
#include "state.cuh"

DEVICE int jobs_in(const Params& params) { return params.queue->jobs + params.queue->sequences * bands_in(params); }

DEVICE void prefetch_maps(const Maps& maps) {
  prefetch_tensormap(maps.k), prefetch_tensormap(maps.q), prefetch_tensormap(maps.v);
  if (kChannelDecay) prefetch_tensormap(maps.g);
  if (kChannelGates) prefetch_tensormap(maps.beta), prefetch_tensormap(maps.w);
  if (kNorm) prefetch_tensormap(maps.norm_gate);
}

class Loader {
 public:
  DEVICE Loader(const Maps& maps, const Params& params, Shared& shared)
      : maps_(maps), params_(params), shared_(shared) {}

  DEVICE void run() {
    const Queue& queue = *params_.queue;
    const int jobs = jobs_in(params_);
    int index = blockIdx.x;
    for (; index < jobs; index = claim()) post_job(job_at(index));
    // Each preparer gets a numbered stop, and these push the last chunks through the rings.
#pragma unroll 1
    for (int stop = 0; stop < max(kStages, kPrepareWarps); ++stop) post({kNoJob, stop}, {}, 0);
    for (; index < jobs + queue.paddings; index = claim()) zero_output(params_, params_.paddings[index - jobs]);
    if (elect_sync()) cp_async_bulk_commit_and_wait();
  }

 private:
  // Values are loaded so many chunks after their keys, because they need no preparing.
  static constexpr int kValueLag = kStages - kValueStages;
  // A state is prefetched so many chunks before the scan needs it. More would overflow the L2 when jobs are short.
  static constexpr int kStateLead = 2;

  // The longest jobs are listed first, so claiming them in order balances the card.
  DEVICE int claim() const { return gridDim.x + shfl(lane() == 0 ? atomicAdd(&params_.queue->claimed, 1) : 0, 0); }

  DEVICE Job job_at(int index) const {
    const Queue& queue = *params_.queue;
    if (index < queue.jobs) return params_.jobs[queue.first_job + index];
    const Sequence seq = params_.sorted[queue.first_sequence + (index - queue.jobs) / bands_in(params_)];
    const Band band = {(index - queue.jobs) % bands_in(params_)};
    return {kResumed, seq.index, seq.start, band, 0, seq.length, seq.source, seq.target, -1, -1, seq.source};
  }

  // The warp finds where a job starts and where its checkpoints fall.
  DEVICE void post_job(const Job& claimed) {
    Job& job = shared_.claimed;
    __syncwarp();
    if (elect_sync()) job = claimed;
    __syncwarp();
    const int start = job.kind == kWarmed ? warm_up_start(params_, job) : job.first;
    __syncwarp();
    if (job.kind == kWarmed && start > 0 && elect_sync()) job.source = job.partial_source = -1;
    __syncwarp();
    int position = start;
    do {
      const bool saves = has_output(job) && job.first < job.end;
      const Checkpoint next = saves ? next_checkpoint(params_, job.sequence, max(position, job.first)) : Checkpoint();
      const int end = min(job.end, next.position);
      post_run(job, position, end, position == start, end == next.position ? next.slot : -1);
      position = end;
    } while (position < job.end);
  }

  static DEVICE bool has_output(const Job& job) { return job.kind == kResumed || job.kind == kWarmed; }

  // A run of no tokens still takes a stage. The time of this loop can limit the kernel.
  DEVICE void post_run(const Job job, int position, int end, bool is_first, int snapshot) {
    const int first_output = has_output(job) ? job.first : job.end, key_head = job.band.head() / params_.group;
    const int common = (job.kind != kTransition) * Chunk::kHasValues | params_.batch_invariant * Chunk::kCareful;
    const int closing = Chunk::kCareful | (end == job.end) * Chunk::kLast;
    int flags = common | is_first * Chunk::kFirst | (kConv && position < kLongestWindow) * Chunk::kCareful;
#pragma unroll 1
    do {
      const bool closes = position + kChunk >= end;
      flags |= (position >= first_output) * Chunk::kHasOutput | closes * closing;
      post(job, {job.start + position, min(end - position, kChunk), flags, closes ? snapshot : -1}, key_head);
      position += kChunk, flags = common;
    } while (position < end);
  }

  // Waits for the oldest chunk to be finished with, and refills its stage of each ring.
  DEVICE void post(const Job& job, const Chunk& chunk, int key_head) {
    mbarrier_wait(shared_.released[stage_.index], stage_.parity ^ 1);
    __syncwarp();
    if (elect_sync()) refill(job, chunk, key_head);
    if (posted_++ >= kValueLag) values_.advance();
    stage_.advance(), loaded_.advance();
  }

  DEVICE void refill(const Job& job, const Chunk& chunk, int key_head) {
    const auto ahead = [&](u32 stages) -> ChunkInfo& { return shared_.infos[(stage_.index + stages) % kStages]; };
    ChunkInfo &info = shared_.infos[stage_.index], &soon = ahead(kStateLead), &lagging = ahead(kValueStages);
    const Chunk done = info.chunk, unloaded = kValueLag ? lagging.chunk : chunk;
    const Band done_band = info.job.band, unloaded_band = kValueLag ? lagging.job.band : job.band;
    const bool starts_soon = soon.chunk.has(Chunk::kFirst);

    if (!kNorm && done.has(Chunk::kHasOutput) && is_handed_over(done.count == kChunk)) send_output(done, done_band);
    info.job = job, info.chunk = chunk;
    load_keys(chunk, job.band.head(), key_head);
    if (starts_soon || posted_ == 0) prefetch_state((posted_ == 0 ? info : soon).job);
    if (posted_ >= kValueLag) load_values(unloaded, unloaded_band);
  }

  DEVICE void load_keys(const Chunk& chunk, int head, int key_head) {
    MBarrier& loaded = shared_.loaded[loaded_.index];
    if (chunk.count == 0) return mbarrier_arrive(loaded);
    KeyTiles& tiles = shared_.keys[stage_.index];
    mbarrier_arrive_expect_tx(loaded, KeyTile::kBytes + QueryTile::kBytes + GateTile::kBytes + EraseTile::kBytes);
    load<KeyTile>(tiles, maps_.k, chunk.token, key_head, loaded);
    load<GateTile>(tiles, maps_.g, chunk.token, head, loaded);
    load<EraseTile>(tiles, maps_.beta, chunk.token, head, loaded);
    // A box outside its tensor arrives as zeros and costs no memory traffic.
    load<QueryTile>(tiles, maps_.q, chunk.has(Chunk::kHasOutput) ? chunk.token : -kChunk, key_head, loaded);
  }

  DEVICE void load_values(const Chunk& chunk, Band band) {
    MBarrier& landed = shared_.landed[values_.index];
    if (!kNorm) cp_async_bulk_commit_and_wait();
    if (chunk.count == 0 || !chunk.has(Chunk::kHasValues)) return mbarrier_arrive(landed);
    ValueTiles& tiles = shared_.values[values_.index];
    const bool has_gates = chunk.has(Chunk::kHasOutput);
    mbarrier_arrive_expect_tx(landed, ValueTile::kBytes + WriteTile::kBytes + (has_gates ? NormGateTile::kBytes : 0));
    load<ValueTile>(tiles, maps_.v, chunk.token, band.head(), landed, band.first_value());
    load<WriteTile>(tiles, maps_.w, chunk.token, band.head(), landed, band.first_value());
    if (has_gates) load<NormGateTile>(tiles, maps_.norm_gate, chunk.token, band.head(), landed);
  }

  template <class Tile, class Tiles>
  static DEVICE void load(Tiles& tiles, const TensorMap& map, int token, int head, MBarrier& landed, int first = 0) {
#pragma unroll
    for (int channel = 0; Tile::kBytes > 0 && channel < Tile::kChannels; channel += Tile::kBoxChannels)
      cp_async_bulk_tensor_load(Tile::at(tiles, u32(-Tile::kHalo), channel), map, token - Tile::kHalo, head,
                                first + channel, landed);
  }

  DEVICE void prefetch_state(const Job& job) const {
    if (const Source* source = source_of(params_, job); kAlignedStates && source && job.band.first_value() == 0)
      cp_async_bulk_prefetch_l2(source, kKeyDim * kValueDim * sizeof(Source));
  }

  DEVICE void send_output(const Chunk& chunk, Band band) {
    ValueTiles& tiles = shared_.values[values_.index];
#pragma unroll
    for (int channel = 0; channel < kBandRows; channel += ValueTile::kBoxChannels)
      if (band.has_row(channel))
        cp_async_bulk_tensor_store(ValueTile::at(tiles, 0, channel), maps_.out, chunk.token, band.head(),
                                   band.first_value() + channel);
  }

  const Maps& maps_;
  const Params& params_;
  Shared& shared_;
  PipelineState<kStages> stage_;
  PipelineState<kLoadedBarriers> loaded_;
  PipelineState<kValueStages> values_;
  int posted_ = 0;
};
