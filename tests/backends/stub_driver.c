// Enough of libcuda.so.1 for Triton's launcher. It runs nothing, and keeps what the last launch was given.
#include <stdint.h>
#include <string.h>

#include "cuda.h"

// The test sets the count and sizes of the parameters, which a real driver reads from the binary.
int parameter_count, parameter_sizes[256];
uint64_t parameters[256], grid_and_stream[4];

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** given, void** extra) {
  uint64_t shape[] = {config->gridDimX, config->gridDimY, config->gridDimZ, (uint64_t)config->hStream};
  memcpy(grid_and_stream, shape, sizeof shape);
  memset(parameters, 0, sizeof parameters);
  for (int i = 0; i < parameter_count; i++) memcpy(&parameters[i], given[i], parameter_sizes[i]);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) { return *value = 227 << 10, 0; }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction function) { return *value = 1024, 0; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, 0; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)1, 0; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return *module = (CUmodule)1, 0; }
CUresult cuModuleGetFunction(CUfunction* found, CUmodule module, const char* name) { return *found = (CUfunction)1, 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return 0; }
