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
};

// The mailbox is a word of host memory. If several threads report, one of their reports remains.
template <class Params> DEVICE void report(const Params& params, int faults, int sequence) {
  faults &= ~params.tolerated;
  if (faults) *params.mailbox = u64(faults) << 32 | u32(sequence);
}
