// The tables that the schedule writes and the other kernels trust. `prefill.py` makes room for them.
#pragma once

// A sequence that has passed every check. Slots are -1 where there is nothing to read or write.
struct alignas(16) Sequence {
  int index, start, length, source, target;
  int history, history_offset;  // where the inputs before it are, if it has a source
};

enum JobKind {
  kNoJob,
  kResumed,     // from a partial state or a slot, or else from zeros
  kWarmed,      // from zeros, far enough before its first token for that not to matter
  kLocal,       // from zeros, without output
  kTransition,  // from the identity, without values or output
};

// Value rows are independent, so a wide head is run as several bands of them. Rows past its end are never stored.
constexpr int kBandRows = BAND_ROWS, kBands = (kValueDim + kBandRows - 1) / kBandRows;

struct Band {
  int index;  // counted through all heads

  DEVICE int head() const { return u32(index) / kBands; }
  DEVICE int first_value() const { return u32(index) % kBands * kBandRows; }
  DEVICE bool has_row(int row) const { return kValueDim % kBandRows == 0 || first_value() + row < kValueDim; }
};

// One band of a run of one sequence's tokens.
struct alignas(16) Job {
  int kind, sequence, start;  // `start` is the sequence's first token
  Band band;
  int first, end;                      // counted from `start`
  int source, target;                  // slots
  int partial_source, partial_target;  // which take their place, unless negative
  int origin;                          // the slot that the sequence resumed from
};
constexpr int kOverwritten = -2;  // in place of an origin that another job may be writing

// Some tokens of padding up to `last`, or of sequence `last` for the convolution.
struct alignas(8) Piece { int first, last; };
constexpr int kPieceTokens = PIECE_TOKENS;

// Of a whole call. Chunks are those of one band.
struct alignas(16) Totals { int paddings, convolutions, chunks; };

// A band that is split exactly. Partial state `first` follows its first job, and pairs of N and M follow that one.
struct alignas(8) Link { int first, summaries; };

// A launch runs some listed jobs, then every band of some sequences, and then zeroes padding.
struct alignas(16) Queue {
  int first_job, jobs, first_sequence, sequences;
  int paddings, links, second_jobs, copies;
  int claimed;
};

// Jobs are listed for the first pass, for the second, and as copies of a state between the two.
enum JobList { kFirstPass, kSecondPass, kCopies, kJobLists };
constexpr int kPartialStatesEach = 3, kListedJobsEach = 2;  // for each CTA of a pass

static_assert(sizeof(Sequence) == SEQUENCE_BYTES && sizeof(Job) == JOB_BYTES && sizeof(Queue) <= JOB_BYTES);
static_assert(sizeof(Totals) <= JOB_BYTES);
static_assert(kPartialStatesEach == PARTIAL_STATES_EACH && kJobLists * kListedJobsEach == JOBS_EACH);
