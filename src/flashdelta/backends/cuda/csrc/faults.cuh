// How a kernel tells the host about a bad value. `spec/faults.py` has the same numbers.
#pragma once

#include "variant.cuh"

enum Fault {
  kOffsets = 1,
  kSlot = 2,
  kWriteSlot = 4,
  kSavedSlot = 8,
  kSharedSlot = 16,
  kTooLong = 32,
  kAccepted = 64,
  kParents = 128,
  kPendingDrafts = 256,
  kPositiveDecay = 512,
  kCursor = 1024,
};

// A sequence keeps the first fault that is found. Joining them as bits would be as short, but before CUDA 13.4 the
// assembler inverts `(a ? x : 0) | (b ? y : 0)` when it is compared with zero and that joins another condition.
DEVICE int first_of(int earlier, bool is_found, int fault) { return earlier ? earlier : is_found ? fault : 0; }

// The mailbox is a word of host memory. If several threads report, one of their reports remains.
template <class Params> DEVICE void report(const Params& params, int faults, int sequence) {
  faults &= ~params.tolerated;
  if (faults) *params.mailbox = u64(faults) << 32 | u32(sequence);
}
