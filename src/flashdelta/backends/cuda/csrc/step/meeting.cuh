// What CTAs do in place of a cluster's barrier. Each counts itself in at a word of device memory and goes on, and the
// last one does what had to wait for them all. None waits for another, so they need not run at the same time.
#pragma once

#include "shared.cuh"

// Scratch memory may hold anything, and zeroing it would take a launch. So a count starts from this number, which is
// made of NaNs that no arithmetic gives, and the last CTA wipes it.
constexpr u64 kEmptyMeeting = 0xffa5'7fc3'ff9b'7fd1;

// One thread of the gates' warp attends each meeting, so that its accesses to the word stay in order.
constexpr int kFirstAttendant = 32 * 3;

class Attendant {
 public:
  DEVICE Attendant(const Params& params, const Place& place) : meeting_(threadIdx.x - kFirstAttendant) {
    const bool is_group = meeting_ == kGroupHasRead;
    const u32 head = is_group ? place.key_head(params) : place.head;
    word_ = params.meetings + (u64(place.sequence) * params.heads + head) * kMeetings + meeting_;
    parties_ = kCtasPerHead * (is_group ? params.group : 1);
  }

  DEVICE bool attends_before_writing() const {
    return (meeting_ == kHeadHasRead && kCtasPerHead > 1 && (kConv || kJournal)) ||
           (meeting_ == kGroupHasRead && kConv);
  }
  DEVICE bool attends_after_writing() const { return meeting_ == kHeadHasWritten && kGathersOutputs; }

  // The first CTA to find no count starts one. A CTA that does this must also arrive.
  DEVICE void open() const {
    if (const u64 found = ld_volatile(word_); found - kEmptyMeeting >= parties_) atomicCAS(word_, found, kEmptyMeeting);
  }

  template <bool kPublishes> DEVICE void arrive(Shared& shared) const {
    const u64 earlier = (kPublishes ? atom_add_acq_rel(word_, 1) : atomicAdd(word_, u64(1))) - kEmptyMeeting;
    if ((shared.is_last[meeting_] = earlier == parties_ - 1)) *word_ = 0;
  }

 private:
  const u32 meeting_;
  u32 parties_;
  u64* word_;
};

// This is early enough to hide behind the loads of the state.
DEVICE void open_meetings(const Params& params, const Place& place) {
  if (!kMeets) return;
  if (const Attendant own(params, place); own.attends_before_writing() || own.attends_after_writing()) own.open();
}

// Every thread calls this, once the CTA has all that another could overwrite. No write is published.
DEVICE void finish_reading(const Params& params, const Place& place, Shared& shared) {
  if (kClustered) barrier_cluster_sync();
  if (!kMeets || kMeetsOnce || !(kConv || kJournal)) return;
  if (const Attendant own(params, place); own.attends_before_writing()) own.arrive<false>(shared);
  __syncthreads();
}

// Every thread calls this after its last output. It says whether all of the head's are now there to be read.
DEVICE bool finish_writing(const Params& params, const Place& place, Shared& shared) {
  __syncthreads();
  const Attendant own(params, place);
  if (own.attends_after_writing() || (kMeetsOnce && own.attends_before_writing())) own.arrive<true>(shared);
  __syncthreads();
  return shared.is_last[kHeadHasWritten];
}

DEVICE bool is_head_s_last_reader(const Shared& shared) { return kCtasPerHead == 1 || shared.is_last[kHeadHasRead]; }
