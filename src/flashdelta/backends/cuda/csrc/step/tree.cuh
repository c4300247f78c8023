// The order in which a tree of drafts runs: depth first, so that most tokens follow the one before them.
//
// A state is set aside at a fork, and taken up again for each later branch. The largest branch goes last, when its
// fork needs no keeping. So each fork that is kept at least halves the tokens below it. Numbered by the logarithm of
// the branches that run meanwhile, five are enough, and the first is the busiest.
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

  int earlier = 0;              // the tokens in the branches before its own
  int largest = 0, second = 0;  // of the sizes of its siblings' branches and its own
#pragma unroll 4
  for (int other = 0; is_node && other < length; ++other) {
    const int theirs = tree.ranks[other];
    const bool is_sibling = theirs >> 16 == rank >> 16;
    const int branch = is_sibling ? theirs >> 8 & 0xff : 0;
    earlier += theirs < rank ? branch : 0;
    second = max(second, min(largest, branch)), largest = max(largest, branch);
  }
  if (is_node) tree.offsets[t] = earlier + 1;  // along a path, these add up to a position
  __syncthreads();

  if (is_node) {
    int sum = 0;
    for (int above = parent; above >= 0; above = tree.parents[above]) sum += tree.offsets[above];
    Node node;
    node.fork = (31 - __clz(second + 1)) * (earlier ? -1 : 1);
#pragma unroll
    for (int back = 0, step = t; back < 4; ++back, step = step < 0 ? step - 1 : tree.parents[step])
      node.steps[back] = step;
    tree.nodes[sum + earlier] = node;
  }
  __syncthreads();
  return has_bad_parents;
}
