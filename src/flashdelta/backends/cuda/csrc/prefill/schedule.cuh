// The first kernel: one CTA checks offsets and slots, and lists the work of the others. Spare CTAs look for slots that
// sequences share.
#pragma once

#include "locate.cuh"
#include "queue.cuh"

constexpr int kScheduleWarps = 32, kScheduleThreads = 32 * kScheduleWarps;

// It starts as zeros.
struct ScheduleShared {
  int warp_ends[2][kScheduleWarps];
  Totals totals;
  QueueShared queue;
};

// Lists the pieces of [first, end) for each lane of a warp. A sequence without tokens still has a history to move.
DEVICE void list_pieces(Piece* list, int& listed, int first, int pieces, int last) {
  const int place = pieces > 0 ? atomicAdd(&listed, pieces) : 0;
  for (u32 lanes = __ballot_sync(kFullMask, pieces > 0); lanes; lanes &= lanes - 1) {
    const int source = __ffsll(lanes) - 1;
    const int its_place = shfl(place, source), its_first = shfl(first, source), its_last = shfl(last, source);
#pragma unroll 1
    for (int i = lane(), count = shfl(pieces, source); i < count; i += 32)
      list[its_place + i] = {its_first + i * kPieceTokens, its_last};
  }
}

DEVICE int pieces_in(int tokens) { return (tokens + kPieceTokens - 1) / kPieceTokens; }

// Checks every sequence, and lists the padding and the convolution's pieces. Returns this thread's first sequence.
DEVICE Sequence locate_all(const Params& params, ScheduleShared& shared, int warp) {
  Totals& totals = shared.totals;
  Sequence own;
  int claimed = 0;
#pragma unroll 1
  for (int base = 0; base <= params.sequences; base += kScheduleThreads) {
    const int index = base + threadIdx.x;
    const Named named = index < params.sequences ? named_by(params, index) : Named{};
    const int first = running_max(named.tokens.end, claimed, shared.warp_ends[base / kScheduleThreads % 2], warp);
    // One more sequence takes the trailing padding.
    Sequence seq = {index, index == params.sequences ? params.tokens : first, 0, -1, -1};
    const Route route = index < params.sequences ? route_of(params, index, named, first) : kOwn;
    if (route != kOwn) seq.start = named.tokens.start;
    else if (index < params.sequences) seq = locate(params, index, named, first);
    if (index < params.sequences) params.located[index] = seq;
    if (params.claims && index <= params.sequences) params.claims[index] = {first, named.tokens.start, route};
    if (base == 0) own = seq;

    list_pieces(params.paddings, totals.paddings, first, pieces_in(seq.start - first), seq.start);
    if (kConv)
      list_pieces(params.convolutions, totals.convolutions, 0, max(pieces_in(seq.length), int(has_work(seq))), index);
    const int chunks = __reduce_add_sync(kFullMask, u32(has_work(seq) ? chunks_in(seq.length) + kJobCost : 0));
    if (lane() == 0 && chunks > 0) atomicAdd(&totals.chunks, chunks);
  }
  __syncthreads();
  return own;
}

extern "C" __global__ void __launch_bounds__(kScheduleThreads, 1)
    prefill_schedule(const __grid_constant__ Params params) {
  ScheduleShared& shared = static_shared_memory<ScheduleShared>();
  const int warp = shfl(threadIdx.x / 32, 0);
  zero_shared<kScheduleWarps>(shared);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const auto use = [&](int sequence, int role) { return use_of(params, sequence, role); };
  if (blockIdx.x > 0) return find_shared_slots(params, (blockIdx.x - 1) * kScheduleWarps + warp, use);
  const Sequence own = locate_all(params, shared, warp);
  if constexpr (!kConv) fill_queue<kScheduleWarps>(params, shared.queue, shared.totals, own, warp);
  else if (threadIdx.x == 0) *params.totals = shared.totals;
}
