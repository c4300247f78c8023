// A lane's place in a fragment, and elementwise arithmetic on fragments.
#pragma once

#include "../variant.cuh"

DEVICE int lane_row() { return lane() / 4; }
DEVICE int lane_column() { return lane() % 4 * 2; }

// The block whose entries are entry(row, column).
template <class F> DEVICE float2 tabulate(F entry) {
  return {entry(lane_row(), lane_column()), entry(lane_row(), lane_column() + 1)};
}

// Zeroes the entries that fail keep(row, column). It selects, because those may be infinite.
template <class F> DEVICE float2 masked(float2 block, F keep) {
  return {keep(lane_row(), lane_column()) ? block.x : 0.f, keep(lane_row(), lane_column() + 1) ? block.y : 0.f};
}

DEVICE float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
DEVICE float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }
DEVICE float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
DEVICE FragC operator+(const FragC& a, const FragC& b) { return {a.top + b.top, a.bottom + b.bottom}; }
DEVICE FragC operator-(const FragC& a, const FragC& b) { return {a.top - b.top, a.bottom - b.bottom}; }
DEVICE float2 ex2_approx(float2 x) { return {ex2_approx(x.x), ex2_approx(x.y)}; }
DEVICE FragC scale_columns(const FragC& a, float2 weights) { return {a.top * weights, a.bottom * weights}; }

template <class T> DEVICE FragA pack(const FragC& left, const FragC& right) {
  return {pack<T>(left.top), pack<T>(left.bottom), pack<T>(right.top), pack<T>(right.bottom)};
}

template <class T> DEVICE FloatFragA widen(const FragA& x) {
  return {unpack<T>(x.block[0]), unpack<T>(x.block[1]), unpack<T>(x.block[2]), unpack<T>(x.block[3])};
}
