// Fills the queue from the sequences that were located: the jobs of those that are split, and then the others, longest
// first. One CTA does this, beside the convolution where there is one.
#pragma once

#include "split.cuh"

constexpr int kClasses = 256;  // of length, eight for each doubling
constexpr int kJobCost = 3;    // in chunks, for moving a state

// It starts as zeros.
struct QueueShared {
  int classes[kClasses];
  int longest;
  Background background;
  SplitShared split;
};

template <int kWarps, class T> DEVICE void zero_shared(T& shared) {
  for (int word = threadIdx.x; word < sizeof(T) / sizeof(int); word += 32 * kWarps)
    reinterpret_cast<int*>(&shared)[word] = 0;
  __syncthreads();
}

DEVICE bool has_work(const Sequence& seq) { return seq.length > 0 || seq.target >= 0; }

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

// `own` is this thread's first sequence.
template <int kWarps>
DEVICE void fill_queue(const Params& params, QueueShared& shared, const Totals& totals, const Sequence& own, int warp) {
  // A long sequence would end after the rest of the card. These are class 0, and the others follow by length.
  const i64 work = i64(totals.chunks) * bands_in(params);
  const auto for_each_sequence = [&](auto visit) {
#pragma unroll 1
    for (int index = threadIdx.x; index < params.sequences; index += 32 * kWarps) {
      const Sequence seq = index < 32 * kWarps ? own : params.located[index];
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

  Queue queue = {};
  const int long_ones = shared.classes[0];
  Splitter<kWarps> splitter(params, shared.split, long_ones, warp);
  if (long_ones > 0 && splitter.split(float(work) / params.workers, shared.longest, shared.background, queue))
    queue.first_sequence = long_ones;
  queue.sequences = shared.classes[kClasses - 1] - queue.first_sequence, queue.paddings = totals.paddings;
  if (threadIdx.x == 0) *params.queue = queue;
}
