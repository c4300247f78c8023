// The order in which a tree of drafts runs: depth first, so that most tokens follow the one before them.
//
// A state is set aside at a fork, and taken up again for each later branch. The largest branch goes last, when its
// fork needs no keeping. So each fork that is kept at least halves the tokens below it, and five are enough.
#pragma once

#include "params.cuh"

constexpr int kMostForks = 5;
static_assert(kMostDrafts < (4 << kMostForks) - 2, "a tree could need more forks at once");
static_assert(kMostDrafts <= 32 * kWarps, "each draft has a thread");

struct alignas(8) Node {
  signed char steps[4];  // its own index and its nearest ancestors'. Negative ones count back into the history.
  int fork;              // before it runs, f + 1 sets the state aside as fork f, and -f - 1 takes that up
};
static_assert(kWindow < 4, "a node knows three ancestors");

constexpr int kTreeNodes = kTree ? kMostDrafts : 1;

struct Tree {
  Node nodes[kTreeNodes];  // in the order of running. The others are by token.
  u64 lineages[kTreeNodes];
  int parents[kTreeNodes], ranks[kTreeNodes], offsets[kTreeNodes];
};

// Every thread of the CTA calls this. It says whether a parent was bad, and then leaves the plan of another tree.
DEVICE bool plan_tree(const Params& params, const Place& place, Tree& tree, int length) {
  const int t = threadIdx.x;
  const bool is_node = t < length;
  const int given = is_node && t > 0 ? clamp_index(params.parents[params.parents_strides(place.sequence, t)]) : -1;
  const bool is_bad = given < -1 || given >= t;
  const int parent = is_bad ? -1 : given;
  if (is_node) tree.parents[t] = parent;
  const bool has_bad_parents = __syncthreads_or(is_bad);

  if (is_node) {
    u64 lineage = 0;
    for (int above = t; above >= 0; above = tree.parents[above]) lineage |= u64(1) << above;
    tree.lineages[t] = lineage;
  }
  __syncthreads();

  // Siblings agree in the high half of their ranks, and run in order of size.
  int size = 0;
#pragma unroll 4
  for (int other = 0; is_node && other < length; ++other) size += tree.lineages[other] >> t & 1;
  const int rank = (parent + 1) << 16 | size << 8 | t;
  if (is_node) tree.ranks[t] = rank;
  __syncthreads();

  int earlier = 0;  // the tokens in the branches before its own
  bool has_later = false;
#pragma unroll 4
  for (int other = 0; is_node && other < length; ++other) {
    const int theirs = tree.ranks[other];
    const bool is_sibling = theirs >> 16 == rank >> 16;
    earlier += is_sibling && theirs < rank ? theirs >> 8 & 0xff : 0;
    has_later |= is_sibling && theirs > rank;
  }
  // Along a path, the low bytes add up to a position, and the high ones to a count of forks that are kept.
  if (is_node) tree.offsets[t] = has_later << 8 | (earlier + 1);
  __syncthreads();

  if (is_node) {
    int sum = 0;
    for (int above = parent; above >= 0; above = tree.parents[above]) sum += tree.offsets[above];
    Node node;
    node.fork = earlier ? -(sum >> 8) - 1 : has_later ? (sum >> 8) + 1 : 0;
#pragma unroll
    for (int back = 0, step = t; back < 4; ++back, step = step < 0 ? step - 1 : tree.parents[step])
      node.steps[back] = step;
    tree.nodes[(sum & 0xff) + earlier] = node;
  }
  __syncthreads();
  return has_bad_parents;
}
