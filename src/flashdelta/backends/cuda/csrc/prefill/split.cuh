// Cuts the heads of long sequences into jobs that run side by side, where they would leave the card idle.
//
// A head that forgets is cut into jobs that each warm up from zeros. Any other is cut exactly, since a run of tokens
// acts on a state as S M + N:
//
//   part          1     2     3    ...   n-1     n
//   first pass  [run] [M,N] [M,N]  ...  [M,N]
//   chain            ---> the state at each cut --->
//   second pass       [run] [run]  ...  [run]  [run]
//
// Time is dealt out in turns: a turn is one CTA for some chunks. A plan is a total time, in one of three shapes.
#pragma once

#include "forgetting.cuh"

constexpr int kMostWorkers = 256;
constexpr int kShortestSplit = 8;  // chunks
// What a plan costs beyond its turns, in chunks, from times in microseconds.
constexpr float kChunkTime = (kChunk == 32 ? 1.3f : 1.f) * (1.f + 0.3f * kConv + 0.3f * kNorm);
constexpr float kCopyCost = 3.f / kChunkTime, kTurnCost = 3.f / kChunkTime;
constexpr float kSecondPassCost = 15.f / kChunkTime, kLinkCost = 1.3f / kChunkTime;

// Where each of some nearly equal parts of a length starts.
struct EvenParts {
  u32 each, longer;

  DEVICE EvenParts(u32 length, u32 parts) : each(length / parts), longer(length - each * parts) {}
  DEVICE int operator()(int part) const { return part * each + min(part, int(longer)); }
};

// The turns that each CTA has in the first pass and in the second, and their length in chunks.
struct Plan {
  int first, second, turn;

  static constexpr int kShapes = 3, kCount = 32 * kShapes;
  static DEVICE Plan of(int index, float even_share) {
    const int first = index % kShapes == 2 ? 2 : 1, second = index % kShapes > 0;
    const float total = fmaxf(even_share, 4.f) * ex2_approx(0.057f * (index / kShapes));  // up to 3.4 shares
    return {first, second, int(total * rcp_approx(first + second)) + 1};
  }
};

// How one head of one sequence is cut. An exact cut's `pieces` are those that are summarised. A warmed cut may start
// with `pairs` of pieces, one in each pass, of which the second goes on from the first and so needs no warm-up.
struct Cut {
  bool is_exact;
  int pieces, pairs;

  DEVICE Cut(int chunks, int warm_up, const Plan& plan) {
    constexpr float kTooMany = 4 * kMostWorkers;
    const auto turns = [&](int work, int each) {
      return int(fminf(ceilf(max(work, 0) * rcp_approx(each) - 1e-3f), kTooMany));
    };
    const int gained = plan.turn - warm_up - 1;  // by each piece after the first, which also has a state to set up
    const int single = chunks <= plan.turn ? 1 : gained > 0 ? 1 + turns(chunks - plan.turn, gained) : int(kTooMany);
    int warmed = single;
    if (plan.first == plan.second && gained > 0 && single > 2) {
      const auto after = [&](int leading) {
        return leading + 2 * turns(chunks - leading * plan.turn, plan.turn + gained);
      };
      warmed = min(single, min(after(1), after(2)));
    }
    const int summarised = max(turns(chunks - plan.first * plan.turn, plan.turn) - 1, 0);
    is_exact = plan.second && plan.first + 3 * summarised + 1 < warmed;
    pieces = is_exact ? summarised : warmed, pairs = !is_exact && warmed < single ? warmed / 2 : 0;
  }
};

// The turns that a plan needs in the first pass, in the second and in either, and its longest chain.
struct Needs { int first, second, either, links; };

// A unit is one band of a long sequence. There are fewer than CTAs, as each is more than an even share of the work.
struct SplitShared {
  Sequence sequences[kMostWorkers];
  int chunks[kMostWorkers], warm_ups[kMostWorkers], first_partials[kMostWorkers];
  Needs needs[Plan::kCount];
  int listed[kJobLists], spare_turns_taken, partial_states, links;
};

// The sequences that are not long. They run whole, in the first pass.
struct Background { int chunks, longest; };

// Every thread of a CTA runs this.
template <int kWarps> class Splitter {
 public:
  DEVICE Splitter(const Params& params, SplitShared& shared, int sequences, int warp)
      : params_(params), shared_(shared), units_(sequences * bands_in(params)), warp_(warp) {}

  // Lists the jobs of all long sequences and counts them in `queue`, unless running them whole is as fast.
  DEVICE bool split(float even_share, int longest, const Background& background, Queue& queue) {
    sample_gates();
    count_turns(even_share);
    // A chunk takes longer on a full card, so a split has to promise a clear gain.
    int best = longest - longest / 8, chosen = Plan::kCount;
#pragma unroll 1
    for (int index = lane(); index < Plan::kCount; index += 32) {
      const int cost = cost_of(Plan::of(index, even_share), shared_.needs[index], background);
      if (cost < best) best = cost, chosen = index;
    }
    chosen = __reduce_min_sync(kFullMask, best == __reduce_min_sync(kFullMask, best) ? chosen : Plan::kCount);
    if (chosen == Plan::kCount) return false;

    const Plan plan = Plan::of(chosen, even_share);
    // The leads of exact cuts are listed first, as they may take two turns.
    if (const int unit = threadIdx.x; unit < units_)
      if (const Cut cut = cut_of(unit, plan); cut.is_exact) list_lead(unit, cut.pieces, plan);
    __syncthreads();
#pragma unroll 1
    for (int unit = warp_; unit < units_; unit += kWarps) {
      if (const Cut cut = cut_of(unit, plan); cut.is_exact) list_exact(unit, cut.pieces, plan);
      else list_warmed(unit, cut, plan.second * params_.workers - shared_.needs[chosen].second);
    }
    __syncthreads();
    queue.jobs = shared_.listed[kFirstPass], queue.second_jobs = shared_.listed[kSecondPass];
    queue.links = shared_.links, queue.copies = shared_.listed[kCopies];
    return true;
  }

 private:
  static_assert(32 * kWarps >= kMostWorkers, "there is a thread for each unit");

  DEVICE const Sequence& sequence_of(int unit) const { return shared_.sequences[unit / bands_in(params_)]; }
  DEVICE Band band_of(int unit) const { return {unit % bands_in(params_)}; }
  DEVICE Cut cut_of(int unit, const Plan& plan) const { return {shared_.chunks[unit], shared_.warm_ups[unit], plan}; }

  DEVICE void sample_gates() {
    constexpr int kEach = 32 / kSamplingLanes;  // units for a warp
#pragma unroll 1
    for (int first = kEach * warp_; first < units_; first += kEach * kWarps) {
      const int own = first + lane() / kSamplingLanes, unit = min(own, units_ - 1);
      const int warm_up = expected_warm_up(params_, sequence_of(unit), band_of(unit).head());
      if (own == unit && lane() % kSamplingLanes == 0)
        shared_.chunks[unit] = chunks_in(sequence_of(unit).length), shared_.warm_ups[unit] = warm_up;
    }
    __syncthreads();
  }

  DEVICE void count_turns(float even_share) {
    constexpr int kEach = 32 * kWarps / Plan::kCount;  // threads for a plan
    if (const int index = threadIdx.x % Plan::kCount; threadIdx.x < kEach * Plan::kCount) {
      const Plan plan = Plan::of(index, even_share);
      Needs own = {};
#pragma unroll 2
      for (int unit = threadIdx.x / Plan::kCount; unit < units_; unit += kEach) {
        const Cut cut = cut_of(unit, plan);
        own.first += cut.is_exact ? plan.first + 2 * cut.pieces : cut.pairs;
        own.second += cut.is_exact ? cut.pieces + 1 : cut.pairs;
        if (cut.is_exact) own.links = max(own.links, cut.pieces);
        else own.either += cut.pieces - 2 * cut.pairs;
      }
      Needs& all = shared_.needs[index];
      atomicAdd(&all.first, own.first), atomicAdd(&all.second, own.second), atomicAdd(&all.either, own.either);
      atomicMax(&all.links, own.links);
    }
    __syncthreads();
  }

  DEVICE int cost_of(const Plan& plan, const Needs& needs, const Background& background) const {
    const float whole = float(background.chunks) * bands_in(params_) * rcp_approx(plan.turn);
    const int room = plan.second * params_.workers - needs.second, spilled = max(needs.either - room, 0);
    if (room < 0 || needs.first + spilled + whole > plan.first * params_.workers) return 0x7fffffff;
    const int first_pass = max(plan.first * plan.turn, background.longest);
    const float between = plan.second ? kSecondPassCost + kLinkCost * needs.links : kCopyCost;
    return first_pass + plan.second * plan.turn + int(between + kTurnCost * (plan.first - 1));
  }

  // Takes `count` from a counter for the whole warp.
  static DEVICE int reserve(int& counter, int count) { return shfl(lane() == 0 ? atomicAdd(&counter, count) : 0, 0); }
  DEVICE Job* reserve_jobs(JobList list, int count) {
    return params_.jobs + first_job_of(params_, list) + reserve(shared_.listed[list], count);
  }

  // Some chunks of a unit, from and to nowhere.
  DEVICE Job job_of(int unit, int kind, int first_chunk, int end_chunk) const {
    const Sequence& seq = sequence_of(unit);
    const auto position = [&](int chunk) { return min(chunk * kChunk, seq.length); };
    const int origin = seq.source < 0 ? -1 : kOverwritten;
    return {kind, seq.index, seq.start, band_of(unit), position(first_chunk), position(end_chunk), -1,
            -1,   -1,        -1,        origin};
  }

  DEVICE void list_lead(int unit, int summaries, const Plan& plan) {
    const Sequence& seq = sequence_of(unit);
    const EvenParts cut(chunks_in(seq.length), plan.first + summaries + 1);
    Job lead = job_of(unit, kResumed, 0, cut(plan.first));
    lead.source = lead.origin = seq.source;
    lead.partial_target = shared_.first_partials[unit] = atomicAdd(&shared_.partial_states, 1 + 2 * summaries);
    params_.jobs[atomicAdd(&shared_.listed[kFirstPass], 1)] = lead;
    if (summaries > 0) params_.links[atomicAdd(&shared_.links, 1)] = {lead.partial_target, summaries};
  }

  DEVICE void list_exact(int unit, int summaries, const Plan& plan) {
    const Sequence& seq = sequence_of(unit);
    const EvenParts cut(chunks_in(seq.length), plan.first + summaries + 1);
    const int partial = shared_.first_partials[unit];
    Job *first_pass = reserve_jobs(kFirstPass, 2 * summaries), *second_pass = reserve_jobs(kSecondPass, summaries + 1);
#pragma unroll 1
    for (int i = lane(); i <= summaries; i += 32) {
      Job job = job_of(unit, kResumed, cut(plan.first + i), cut(plan.first + i + 1));
      job.partial_source = partial + max(2 * i - 1, 0);
      if (i == summaries) job.target = seq.target, job.origin = seq.source;
      second_pass[i] = job;
      for (int which = 0; i < summaries && which < 2; ++which) {
        job.kind = which ? kTransition : kLocal, job.partial_source = -1;
        job.partial_target = partial + 1 + 2 * i + which;
        first_pass[2 * i + which] = job;
      }
    }
  }

  // Any piece that warms up may turn out to need the state that the sequence resumes from, and the last piece
  // overwrites it. So the slot is read only before the chain and written only after it, by a copy if need be.
  DEVICE void list_warmed(int unit, const Cut& cut, int spare_second_turns) {
    const Sequence& seq = sequence_of(unit);
    const int pieces = cut.pieces, pairs = cut.pairs, singles = pieces - 2 * pairs;
    const int chunks = shared_.chunks[unit], warm_up = shared_.warm_ups[unit] + 1;
    const auto warm_ups_up_to = [&](int piece) { return piece < 2 * pairs ? piece / 2 : piece - pairs; };
    const EvenParts time(chunks + warm_ups_up_to(pieces - 1) * warm_up, pieces);
    const auto end_of = [&](int piece) { return piece < 0 ? 0 : time(piece + 1) - warm_ups_up_to(piece) * warm_up; };
    // Whether a single piece is in the second pass changes no bit, so it does not matter that warps race for its turns.
    const int room = spare_second_turns - reserve(shared_.spare_turns_taken, singles);
    const int late = min(max(room, 0), singles), early = singles - late;
    const int copied = reserve(shared_.partial_states, 1 + pairs);
    Job *first_pass = reserve_jobs(kFirstPass, pairs + early), *second_pass = reserve_jobs(kSecondPass, pairs + late);
#pragma unroll 1
    for (int i = lane(); i < pairs; i += 32) {
      const int first = end_of(2 * i - 1), middle = max(end_of(2 * i), first);
      Job job = job_of(unit, i == 0 ? kResumed : kWarmed, first, middle);
      Job rest = job_of(unit, kResumed, middle, end_of(2 * i + 1));
      job.source = seq.source, job.partial_target = rest.partial_source = copied + 1 + i;
      if (2 * i + 2 == pieces) rest.origin = seq.source, rest.target = seq.target;
      first_pass[i] = job, second_pass[i] = rest;
    }
#pragma unroll 1
    for (int i = lane(); i < singles; i += 32) {
      const int piece = 2 * pairs + i;
      Job job = job_of(unit, piece == 0 ? kResumed : kWarmed, end_of(piece - 1), end_of(piece));
      if (i < early) job.source = seq.source;
      else job.partial_source = copied;
      if (i == singles - 1) job.origin = seq.source, job.target = seq.target, job.partial_target = late ? -1 : copied;
      (i < early ? first_pass[pairs + i] : second_pass[pairs + i - early]) = job;
    }
    if (lane() > 0 || singles == 0) return;
    Job copy = job_of(unit, kResumed, chunks, chunks);
    if (late) copy.source = seq.source, copy.partial_target = copied;
    else copy.partial_source = copied, copy.target = seq.target, copy.origin = seq.source;
    params_.jobs[first_job_of(params_, kCopies) + atomicAdd(&shared_.listed[kCopies], 1)] = copy;
  }

  const Params& params_;
  SplitShared& shared_;
  const int units_, warp_;
};
