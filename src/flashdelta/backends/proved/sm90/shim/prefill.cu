// The frozen prefill, over today's PTX wrappers.
#define PINNED_LANE  // the kernel defines it too, but after the wrappers are read
#include "old_names.cuh"

#include "../csrc/prefill.cu"
