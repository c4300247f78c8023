// The first kernel: one CTA checks offsets and slots, and lists the work of the others, longest first. Spare CTAs look
// for slots that sequences share.
#pragma once

#include "locate.cuh"
#include "split.cuh"

constexpr int kScheduleThreads = 32 * kScheduleWarps;
constexpr int kClasses = 256;  // of length, eight for each doubling
constexpr int kJobCost = 3;    // in chunks, for moving a state

// It starts as zeros.
struct ScheduleShared {
  int warp_ends[2][kScheduleWarps];
  int classes[kClasses];
  int paddings, convolutions, chunks, longest;
  Background background;
  SplitShared split;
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
DEVICE bool has_work(const Sequence& seq) { return seq.length > 0 || seq.target >= 0; }

// Checks every sequence, and lists the padding and the convolution's pieces. Returns this thread's first sequence.
DEVICE Sequence locate_all(const Params& params, ScheduleShared& shared, int warp) {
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

    list_pieces(params.paddings, shared.paddings, first, pieces_in(seq.start - first), seq.start);
    if (kConv)
      list_pieces(params.convolutions, shared.convolutions, 0, max(pieces_in(seq.length), int(has_work(seq))), index);
    const int chunks = __reduce_add_sync(kFullMask, u32(has_work(seq) ? chunks_in(seq.length) + kJobCost : 0));
    if (lane() == 0 && chunks > 0) atomicAdd(&shared.chunks, chunks);
  }
  __syncthreads();
  return own;
}

// Turns the count of each class into the place of its first member.
DEVICE void accumulate(int (&classes)[kClasses]) {
  int* own = classes + kClasses / 32 * lane();
  int total = 0;
#pragma unroll
  for (int i = 0; i < kClasses / 32; ++i) total += own[i];
  int end = total;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = shfl(end, lane() - distance);
    if (lane() >= distance) end += earlier;
  }
#pragma unroll
  for (int i = kClasses / 32 - 1; i >= 0; --i) own[i] = end -= own[i];
}

DEVICE void schedule(const Params& params, ScheduleShared& shared, int warp) {
  const Sequence own = locate_all(params, shared, warp);
  // A long sequence would end after the rest of the card. These are class 0, and the others follow by length.
  const i64 work = i64(shared.chunks) * bands_in(params);
  const auto for_each_sequence = [&](auto visit) {
#pragma unroll 1
    for (int index = threadIdx.x; index < params.sequences; index += kScheduleThreads) {
      const Sequence seq = index < kScheduleThreads ? own : params.located[index];
      const int chunks = chunks_in(seq.length), by_length = (__float_as_uint(1.f + chunks) >> 20) - (127 << 3);
      const bool is_long = params.may_split && chunks >= kShortestSplit && i64(chunks) * params.workers > work;
      if (has_work(seq)) visit(seq, chunks, is_long ? 0 : kClasses - 1 - by_length);
    }
    __syncthreads();
  };
  for_each_sequence([&](const Sequence&, int chunks, int its_class) {
    atomicAdd(&shared.classes[its_class], 1);
    atomicMax(its_class == 0 ? &shared.longest : &shared.background.longest, chunks);
    if (its_class > 0) atomicAdd(&shared.background.chunks, chunks + kJobCost);
  });
  if (warp == 0) accumulate(shared.classes);
  __syncthreads();
  // The order within a class varies from run to run, and changes no result.
  for_each_sequence([&](const Sequence& seq, int, int its_class) {
    const int place = atomicAdd(&shared.classes[its_class], 1);
    params.sorted[place] = seq;
    if (its_class == 0) shared.split.sequences[place] = seq;
  });

  int split = shared.classes[0];
  Splitter splitter(params, shared.split, split, warp);
  if (split > 0 && !splitter.split(float(work) / params.workers, shared.longest, shared.background)) split = 0;
  if (threadIdx.x > 0) return;
  const int whole = shared.classes[kClasses - 1] - split, *listed = shared.split.listed;
  Queue queue = {0, listed[kFirstPass], split, whole, shared.paddings, shared.convolutions};
  queue.links = shared.split.links, queue.second_jobs = listed[kSecondPass], queue.copies = listed[kCopies];
  *params.queue = queue;
}

extern "C" __global__ void __launch_bounds__(kScheduleThreads, 1)
    prefill_schedule(const __grid_constant__ Params params) {
  ScheduleShared& shared = static_shared_memory<ScheduleShared>();
  const int warp = shfl(threadIdx.x / 32, 0);
  for (int word = threadIdx.x; word < sizeof(shared) / sizeof(int); word += kScheduleThreads)
    reinterpret_cast<int*>(&shared)[word] = 0;
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (blockIdx.x == 0) return schedule(params, shared, warp);
  const auto use = [&](int sequence, int role) { return use_of(params, sequence, role); };
  find_shared_slots(params, (blockIdx.x - 1) * kScheduleWarps + warp, use);
}
