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
// Time is dealt out in turns: a turn is one CTA for some chunks. Each warp tries one total time, in three shapes.
#pragma once

#include "forgetting.cuh"

constexpr int kScheduleWarps = 32;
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
struct Shape {
  int first, second, turn;

  static constexpr int kCount = 3;
  static DEVICE Shape of(int index, int attempt, float even_share) {
    const int first = index == 2 ? 2 : 1, second = index > 0;
    const float total = fmaxf(even_share, 4.f) * ex2_approx(0.057f * attempt);  // up to 3.4 shares
    return {first, second, int(total * rcp_approx(first + second)) + 1};
  }
};

// How one head of one sequence is cut. An exact cut's `pieces` are those that are summarised.
struct Cut {
  bool is_exact;
  int pieces;

  DEVICE Cut(int chunks, int warm_up, const Shape& shape) {
    constexpr float kTooMany = 4 * kMostWorkers;
    const auto turns = [&](int work, int each) { return int(fminf(ceilf(work * rcp_approx(each) - 1e-3f), kTooMany)); };
    const int gained = shape.turn - warm_up - 1;  // by each piece after the first, which also has a state to set up
    const int warmed = chunks <= shape.turn ? 1 : gained > 0 ? 1 + turns(chunks - shape.turn, gained) : int(kTooMany);
    const int summarised = max(turns(chunks - shape.first * shape.turn, shape.turn) - 1, 0);
    is_exact = shape.second && shape.first + 3 * summarised + 1 < warmed;
    pieces = is_exact ? summarised : warmed;
  }
};

// A unit is one band of a long sequence. There are fewer than CTAs, as each is more than an even share of the work.
struct SplitShared {
  Sequence sequences[kMostWorkers];
  int chunks[kMostWorkers], warm_ups[kMostWorkers], first_partials[kMostWorkers];
  int costs[Shape::kCount][kScheduleWarps];
  int listed[kJobLists], second_turns, partial_states, links;
};

// The sequences that are not long. They run whole, in the first pass.
struct Background { int chunks, longest; };

// Every thread of the schedule's CTA runs this.
class Splitter {
 public:
  DEVICE Splitter(const Params& params, SplitShared& shared, int sequences, int warp)
      : params_(params), shared_(shared), units_(sequences * bands_in(params)), warp_(warp) {}

  // Lists the jobs of all long sequences, unless running them whole is as fast.
  DEVICE bool split(float even_share, int longest, const Background& background) {
#pragma unroll 1
    for (int unit = warp_; unit < units_; unit += kScheduleWarps) {
      const int warm_up = expected_warm_up(params_, sequence_of(unit), band_of(unit).head());
      if (lane() == 0) shared_.chunks[unit] = chunks_in(sequence_of(unit).length), shared_.warm_ups[unit] = warm_up;
    }
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < Shape::kCount; ++index) {
      const int cost = cost_of(Shape::of(index, warp_, even_share), background);
      if (lane() == 0) shared_.costs[index][warp_] = cost;
    }
    __syncthreads();

    // A chunk takes longer on a full card, so a split has to promise a clear gain.
    int best = longest - longest / 8, chosen = -1;
#pragma unroll
    for (int index = 0; index < Shape::kCount; ++index) {
      const int own = shared_.costs[index][lane()], least = __reduce_min_sync(kFullMask, own);
      const int attempt = __reduce_min_sync(kFullMask, own == least ? lane() : kScheduleWarps);
      if (least < best) best = least, chosen = attempt * Shape::kCount + index;
    }
    if (chosen < 0) return false;
    const Shape shape = Shape::of(chosen % Shape::kCount, chosen / Shape::kCount, even_share);
    // The leads of exact cuts are listed first, as they may take two turns. Those cuts also claim their second turns.
    if (const int unit = threadIdx.x; unit < units_)
      if (const Cut cut = cut_of(unit, shape); cut.is_exact) list_lead(unit, cut.pieces, shape);
    __syncthreads();
#pragma unroll 1
    for (int unit = warp_; unit < units_; unit += kScheduleWarps) {
      if (const Cut cut = cut_of(unit, shape); cut.is_exact) list_exact(unit, cut.pieces, shape);
      else list_warmed(unit, cut.pieces, shape);
    }
    __syncthreads();
    return true;
  }

 private:
  DEVICE const Sequence& sequence_of(int unit) const { return shared_.sequences[unit / bands_in(params_)]; }
  DEVICE Band band_of(int unit) const { return {unit % bands_in(params_)}; }
  DEVICE Cut cut_of(int unit, const Shape& shape) const {
    return {shared_.chunks[unit], shared_.warm_ups[unit], shape};
  }

  DEVICE int cost_of(const Shape& shape, const Background& background) const {
    u32 first = 0, second = 0, either = 0;
    int links = 0;
#pragma unroll 1
    for (int unit = lane(); unit < units_; unit += 32) {
      const Cut cut = cut_of(unit, shape);
      if (cut.is_exact) first += shape.first + 2 * cut.pieces, second += cut.pieces + 1, links = max(links, cut.pieces);
      else either += cut.pieces;
    }
    const float whole = float(background.chunks) * bands_in(params_) * rcp_approx(shape.turn);
    const float in_first = __reduce_add_sync(kFullMask, first) + whole;
    const int in_second = __reduce_add_sync(kFullMask, second), second_room = shape.second * params_.workers;
    const int spilled = max(int(__reduce_add_sync(kFullMask, either)) - (second_room - in_second), 0);
    links = __reduce_max_sync(kFullMask, links);
    if (in_second > second_room || in_first + spilled > shape.first * params_.workers) return 0x7fffffff;
    const int first_pass = max(shape.first * shape.turn, background.longest);
    const float between = shape.second ? kSecondPassCost + kLinkCost * links : kCopyCost;
    return first_pass + shape.second * shape.turn + int(between + kTurnCost * (shape.first - 1));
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

  DEVICE void list_lead(int unit, int summaries, const Shape& shape) {
    const Sequence& seq = sequence_of(unit);
    const EvenParts cut(chunks_in(seq.length), shape.first + summaries + 1);
    Job lead = job_of(unit, kResumed, 0, cut(shape.first));
    lead.source = lead.origin = seq.source;
    lead.partial_target = shared_.first_partials[unit] = atomicAdd(&shared_.partial_states, 1 + 2 * summaries);
    params_.jobs[atomicAdd(&shared_.listed[kFirstPass], 1)] = lead;
    params_.links[atomicAdd(&shared_.links, 1)] = {lead.partial_target, summaries};
    atomicAdd(&shared_.second_turns, summaries + 1);
  }

  DEVICE void list_exact(int unit, int summaries, const Shape& shape) {
    const Sequence& seq = sequence_of(unit);
    const EvenParts cut(chunks_in(seq.length), shape.first + summaries + 1);
    const int partial = shared_.first_partials[unit];
    Job *first_pass = reserve_jobs(kFirstPass, 2 * summaries), *second_pass = reserve_jobs(kSecondPass, summaries + 1);
#pragma unroll 1
    for (int i = lane(); i <= summaries; i += 32) {
      Job job = job_of(unit, kResumed, cut(shape.first + i), cut(shape.first + i + 1));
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

  // Any piece may turn out to need the state that the sequence resumes from, and the last overwrites it. So one of the
  // two states is copied between the passes, and the slot is read only before that and written only after.
  DEVICE void list_warmed(int unit, int pieces, const Shape& shape) {
    const Sequence& seq = sequence_of(unit);
    const int chunks = chunks_in(seq.length), warm_up = min(shared_.warm_ups[unit] + 1, chunks);
    const EvenParts cut(chunks - warm_up, pieces);
    // Whether a piece is in the second pass changes no bit, so it does not matter that warps race for its turns.
    const int room = shape.second * params_.workers - reserve(shared_.second_turns, pieces);
    const int late = min(max(room, 0), pieces), early = pieces - late, partial = reserve(shared_.partial_states, 1);
    Job *first_pass = reserve_jobs(kFirstPass, early), *second_pass = reserve_jobs(kSecondPass, late);
#pragma unroll 1
    for (int i = lane(); i < pieces; i += 32) {
      Job job = job_of(unit, i == 0 ? kResumed : kWarmed, i == 0 ? 0 : warm_up + cut(i), warm_up + cut(i + 1));
      if (i < early) job.source = seq.source;
      else job.partial_source = partial;
      if (i == pieces - 1) job.origin = seq.source, job.target = seq.target, job.partial_target = late ? -1 : partial;
      (i < early ? first_pass[i] : second_pass[i - early]) = job;
    }
    if (lane() > 0) return;
    Job copy = job_of(unit, kResumed, chunks, chunks);
    if (late) copy.source = seq.source, copy.partial_target = partial;
    else copy.partial_source = partial, copy.target = seq.target, copy.origin = seq.source;
    params_.jobs[first_job_of(params_, kCopies) + atomicAdd(&shared_.listed[kCopies], 1)] = copy;
  }

  const Params& params_;
  SplitShared& shared_;
  const int units_, warp_;
};
