// Marks all but the `drop` smallest magnitudes of each row. Among equals, the first are dropped.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"

// Short rows, as in 2:4 sparsity: rank each value against the others.
inline void select_by_rank(const int32_t* sizes, uint8_t* keep, int width, int drop) {
  for (int i = 0; i < width; ++i) {
    int rank = 0;
    for (int j = 0; j < width; ++j) rank += sizes[j] < int64_t(sizes[i]) + (j < i);
    keep[i] = rank >= drop;
  }
}

// Long rows: find the cut bit by bit. Counting vectorises, which partitioning does not.
inline void select_by_cut(const int32_t* __restrict sizes, uint8_t* __restrict keep, int64_t width,
                          int64_t drop) {
  int32_t cut = 0;
  int64_t below = 0;
  for (int bit = 30; bit >= 0 && below < drop; --bit) {
    const int32_t candidate = cut | 1 << bit;
    uint32_t count = 0;
    for (int64_t i = 0; i < width; ++i) count += sizes[i] < candidate;
    const int32_t accept = -int32_t(count <= drop);  // a branch would be mispredicted
    cut |= candidate & accept, below = std::max<int64_t>(below, count & accept);
  }
  for (int64_t i = 0; i < width; ++i) keep[i] = sizes[i] >= cut;
  for (int64_t i = 0; below < drop; ++i) {
    if (sizes[i] == cut) keep[i] = 0, ++below;
  }
}

inline void select_rows(Buffer source, uint8_t* keep, int64_t begin, int64_t end, int64_t width,
                        int64_t drop) {
  const int64_t rows_at_once = std::max<int64_t>(1, 1024 / width);
  std::vector<int32_t> sizes(rows_at_once * width + kLanes);
  for (int64_t row = begin; row < end; row += rows_at_once) {
    const int64_t count = std::min(rows_at_once, end - row) * width;
    source.visit([&](auto type, auto* from) {
      for (int64_t i = 0; i < count; i += kLanes) {
        Floats x = load<decltype(type)>(from + row * width + i, count - i);
        Ints size = lesser(magnitude_bits(x), splat(kInfinityBits + 1));  // all NaNs are equal
        std::memcpy(&sizes[i], &size, sizeof size);
      }
    });
    for (int64_t i = 0; i < count; i += width) {
      uint8_t* out = keep + row * width + i;
      if (width == 4) {
        select_by_rank(&sizes[i], out, 4, int(drop));  // a constant width unrolls
      } else if (width <= 32) {
        select_by_rank(&sizes[i], out, int(width), int(drop));
      } else {
        select_by_cut(&sizes[i], out, width, drop);
      }
    }
  }
}
