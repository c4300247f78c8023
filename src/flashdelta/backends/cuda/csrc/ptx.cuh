// Every instruction that is not plain C++, in a wrapper named after it. The tests swap this one header for an
// emulator that runs on a CPU.
#pragma once

#include "types.cuh"

#define DEVICE __device__ __forceinline__

#include "ptx/numeric.cuh"
#include "ptx/sync.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/tma.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"
