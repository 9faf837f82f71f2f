// The reference's `best_factors` and `round_panel`, operation for operation.
#pragma once

#include <memory>

#include "quantize.h"

struct Search {
  const float *blocks, *importance, *factors;
  float* best;
  int64_t count, trials;
};

// Finds the best factor for each block of the tiles from `begin` to `end`.
inline void best_factors(const Search& s, const Job& job, int64_t begin, int64_t end) {
  const int64_t size = job.size;
  const TileQuantizer quantize(job);
  RowTiles tiles(Layout{1, s.count, size, 1, size});
  const std::unique_ptr<Floats[]> scratch(new Floats[3 * size]);
  Floats *values = &scratch[0], *importance = &scratch[size], *trial = &scratch[2 * size];
  for (int64_t item = begin; item < end; ++item) {
    tiles.seek(item);
    tiles.gather(Fp32{}, s.blocks, values), tiles.gather(Fp32{}, s.importance, importance);
    const Place& place = tiles.place(0);
    const Ranges own = ranges_from(Ints{}, job, place.first_block, place.lanes);
    Floats best = splat(s.factors[0]), least = (Floats)splat(kInfinityBits);
    for (int64_t n = 0; n < s.trials; ++n) {
      std::copy_n(values, size, trial);
      quantize(trial, place, Ranges{own.main * s.factors[n], own.negative * s.factors[n], own.broken});
      const Floats cost = folded_sum(size, [&](int64_t k) FLATTENED {
        return (trial[k] - values[k]) * (trial[k] - values[k]) * importance[k];
      });
      best = cost < least ? splat(s.factors[n]) : best, least = lesser(cost, least);
    }
    store<Fp32>(s.best + place.first_block, best, place.lanes);
  }
}

// The arguments of the reference's `round_panel`: `wanted` is its `targets`, `pulls` its `feedback`.
struct Panel {
  float *wanted, *rounded;
  const float *pulls, *step, *zero, *levels;
  int64_t columns, rows, level_count;

  Floats nearest(Floats x) const {
    Ints low{};  // the first of the levels that are still in the running
    for (int64_t count = level_count; count > 1; count -= count / 2) {
      const Ints middle = low + int32_t(count / 2);
      low = x > (gather(levels, middle - 1) + gather(levels, middle)) * 0.5f ? middle : low;
    }
    return gather(levels, low);
  }
};

// Rounds the vectors of rows from `begin` to `end`. A few go together, since each column waits for
// the one before.
inline void round_panel(const Panel& p, int64_t begin, int64_t end) {
  constexpr int kTogether = 4;
  const std::unique_ptr<Floats[]> moves(new Floats[kTogether * p.columns]);
  const int64_t last = std::min(end * kLanes, p.rows);
  for (int64_t row = begin * kLanes; row < last; row += kTogether * kLanes) {
    for (int64_t j = 0; j < p.columns; ++j) {
      const int64_t at = j * p.rows + row;
      Floats x[kTogether];
#pragma GCC unroll 4
      for (int v = 0; v < kTogether; ++v) x[v] = load<Fp32>(p.wanted + at + v * kLanes, last - row - v * kLanes);
      for (int64_t i = 0; i < j; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < kTogether; ++v) x[v] += p.pulls[j * p.columns + i] * moves[i * kTogether + v];
      }
#pragma GCC unroll 4
      for (int v = 0; v < kTogether; ++v) {
        const int64_t here = at + v * kLanes, count = last - row - v * kLanes;
        const Floats step = load<Fp32>(p.step + here, count);
        const Floats zero = p.zero ? load<Fp32>(p.zero + here, count) : Floats{};
        const Floats found = (p.nearest((step == 0.0f ? Floats{} : x[v] / step) + zero) - zero) * step;
        moves[j * kTogether + v] = load<Fp32>(p.rounded + here, count) - found;
        store<Fp32>(p.wanted + here, x[v], count), store<Fp32>(p.rounded + here, found, count);
      }
    }
  }
}
