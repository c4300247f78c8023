// Offsets, slots and counts as callers give them.
#pragma once

#include "variant.cuh"

// An index tensor that a call lacks has the type `Absent`.
enum Absent {};
template <class T> constexpr bool kHas = !kSame<T, Absent>;
using Offset = CU_SEQLENS_TYPE;
using Slot = SLOTS_TYPE;
using WriteSlot = WRITE_SLOTS_TYPE;
using Accepted = ACCEPTED_TYPE;
using SnapshotSlot = SNAPSHOT_SLOTS_TYPE;

constexpr bool kTable = TABLE;
constexpr bool kRolling = ROLLING;

// A value that does not fit an int becomes one that is out of every range. That of parents starts at -1.
template <class T> DEVICE int clamp_index(T index) {
  return index == int(index) ? int(index) : index < 0 ? -2 : 0x7fffffff;
}

// One sequence's offsets. Those that are out of range become zeros.
struct Offsets {
  int start, end;
  bool in_range, is_empty;
};
