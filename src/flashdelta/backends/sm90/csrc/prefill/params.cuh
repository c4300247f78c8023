// What the prefill is compiled for and launched with. `prefill.py` defines the macros.
#pragma once

#include "../faults.cuh"

constexpr bool kKeyMajor = KEY_MAJOR;
constexpr bool kMayReflect = MAY_REFLECT;
constexpr int kChunk = CHUNK;
constexpr int kBlocks = kChunk / 8;
static_assert(kChunk == 16 || kChunk == 32, "a chunk is whole 16-token fragments, with at most a token for each lane");

struct Maps {
  MAPS_FIELDS  // a TensorMap for each of `_MAPPED` in prefill.py
};

// Strides are in elements, by token (or slot) and by head.
struct Strides {
  Stride outer, head;
  DEVICE i64 operator()(int at_outer, int at_head) const { return at_outer * outer + at_head * head; }
};

enum JobKind { kEmpty, kWhole, kFirst, kResumed, kLocal, kTransition };

// One head of a run of tokens as the schedule lists it, or what is left of it. See `triton/jobs.py`.
struct alignas(16) Job {
  int kind, token, remaining, head;
  int source, target, first_output, chunk;
  int origin;  // the slot that its sequence resumed from

  __device__ bool has_output() const { return token >= first_output; }
  __device__ bool has_values() const { return kind != kTransition; }
  // A whole chunk of 16-bit output leaves by TMA, from the value tile. The scan stores any other itself.
  __device__ bool has_boxed_output() const { return sizeof(Output) == 2 && remaining >= kChunk && has_output(); }
  __device__ void advance() { token += kChunk, remaining -= kChunk, ++chunk; }
  __device__ int sequence() const { return chunk - token / kChunk; }  // the schedule adds it to each chunk's number
};

struct Params {
  PARAMS_FIELDS  // from `_params` in prefill.py
};
