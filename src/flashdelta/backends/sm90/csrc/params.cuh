// What a kernel is compiled for and launched with. `kernel.py` defines the macros and mirrors the structs.
#pragma once

#include "types.cuh"

using Input = INPUT;  // q, k and v
using Gate = GATE;
using Beta = BETA;
using Write = WRITE;
using Rate = RATE;
using Bias = BIAS;
using Output = OUTPUT;
using Source = SOURCE;
using Target = TARGET;

constexpr bool kChannelDecay = CHANNEL_DECAY;  // KDA and GDN-2
constexpr bool kChannelGates = CHANNEL_GATES;  // GDN-2
constexpr bool kBounded = BOUNDED;
constexpr bool kSoftplus = SOFTPLUS;
constexpr bool kKeyMajor = KEY_MAJOR;
constexpr bool kAlignedStates = ALIGNED_STATES;
constexpr bool kRawBeta = RAW_BETA;

constexpr int kDim = 128;
constexpr int kChunk = 16;

struct Maps { TensorMap q, k, v, g, beta, w; };

// Strides are in elements, by token (or slot) and by head.
struct Strides {
  i64 outer, head;
  __device__ i64 operator()(int at_outer, int at_head) const { return at_outer * outer + at_head * head; }
};

struct Params {
  const Gate* g;
  const Beta* beta;
  const Rate* A_log;
  const Bias* dt_bias;
  Output* out;
  const Source* source;
  Target* target;
  int* pieces;
  float* carries;
  Strides g_strides, beta_strides, out_strides, source_strides, target_strides;
  int jobs;  // pieces x heads
  int heads, group, l2norm;
  float scale, lower_bound, beta_factor;
};

// The piece table, as the schedule kernel writes it.
enum Kind { kEmpty, kWhole, kFirst, kResumed, kLocal, kTransition };
constexpr int kPieceFields = 8;
constexpr int kCounterField = 6;

// One head of one piece, or what is left of it.
struct alignas(16) Job {
  int kind, token, remaining, head;
  int source, target;
  __device__ bool has_output() const { return kind < kLocal; }
  __device__ bool has_values() const { return kind != kTransition; }
};
