// What the prefill is compiled for and launched with. `prefill.py` defines the macros and mirrors the structs.
#pragma once

#include "../faults.cuh"

constexpr bool kKeyMajor = KEY_MAJOR;
constexpr bool kMayReflect = MAY_REFLECT;
constexpr int kChunk = CHUNK;
constexpr int kBlocks = kChunk / 8;

struct Maps { TensorMap q, k, v, g, beta, w, out; };

// Strides are in elements, by token (or slot) and by head.
struct Strides {
  i64 outer, head;
  DEVICE i64 operator()(int at_outer, int at_head) const { return at_outer * outer + at_head * head; }
};

enum JobKind { kEmpty, kWhole, kFirst, kResumed, kLocal, kTransition };

// One head of a run of tokens as the schedule lists it, or what is left of it. See `triton/jobs.py`.
struct alignas(16) Job {
  int kind, token, remaining, head;
  int source, target, first_output, chunk;

  __device__ bool has_output() const { return token >= first_output; }
  __device__ bool has_values() const { return kind != kTransition; }
  // A whole chunk of 16-bit output leaves by TMA, from the value tile. The scan stores any other itself.
  __device__ bool has_boxed_output() const { return sizeof(Output) == 2 && remaining >= kChunk && has_output(); }
  __device__ void advance() { token += kChunk, remaining -= kChunk, ++chunk; }
  __device__ int sequence() const { return chunk - token / kChunk; }  // the schedule adds it to each chunk's number
};

struct Params {
  const Gate* g;
  const Beta* beta;
  const Rate* A_log;
  const Bias* dt_bias;
  Output* out;
  const Source* source;
  Target* target;
  Snapshot* snapshots;
  Job* jobs;  // an empty job follows the last, and its `token` counts the jobs claimed
  float* partial_states;
  const int* snapshot_slots;  // by the token after a chunk, divided by kChunk
  const Input *q, *k;
  u64* mailbox;
  Strides g_strides, beta_strides, out_strides, source_strides, target_strides, snapshot_strides;
  int job_count, heads, group;
  int any_state_is_stored;  // treat each chunk as if it were its job's last
  Scalars scalars;
  Strides q_strides, k_strides;
  int tolerated;
};
