// sums.py, operation for operation. Each lane has a sum of its own.
#pragma once

#include "simd.h"

inline int ceil_log2(int64_t count) { return count <= 1 ? 0 : 64 - __builtin_clzll(count - 1); }

// Returns the folded sum of the terms first, first + stride, ... below `count`.
template <class Term> Floats folded_from(int64_t first, int64_t stride, int64_t count, const Term& term) {
  auto at = [&](int n) FLATTENED { return first + n * stride < count ? term(first + n * stride) : Floats{}; };
  if (8 * stride >= count) return ((at(0) + at(4)) + (at(2) + at(6))) + ((at(1) + at(5)) + (at(3) + at(7)));
  return folded_from(first, 2 * stride, count, term) + folded_from(first + stride, 2 * stride, count, term);
}

template <class Term> INLINE Floats folded_sum(int64_t count, const Term& term) {
  return folded_from(0, 1, count, term);
}

inline Floats mean_magnitude(const Floats* tile, int64_t count, Ints largest) {
  const int spare = 38 - ceil_log2(count);
  const Ints top = greater(largest >> 23, splat(1));
  Longs total{};
  for (int64_t k = 0; k < count; ++k) {
    const Ints bits = magnitude_bits(tile[k]), exponent = greater(bits >> 23, splat(1));
    const Longs mantissa = __builtin_convertvector(bits - ((exponent - 1) << 23), Longs);
    total += (mantissa << spare) >> __builtin_convertvector(lesser(top - exponent, splat(63)), Longs);
  }
  Floats mean;
  for (int i = 0; i < kLanes; ++i) mean[i] = float(2 * (total[i] / count) + (total[i] % count != 0));
  return mean * power_of_two(splat(-24 - spare)) * power_of_two(top - 127);
}
