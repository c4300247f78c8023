// The frozen step, over today's PTX wrappers.
#include "old_names.cuh"

#include "../csrc/step.cu"
