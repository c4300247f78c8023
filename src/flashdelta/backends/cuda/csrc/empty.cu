// Compiled to learn whether NVRTC works and knows Hopper.
extern "C" __global__ void empty() {}
