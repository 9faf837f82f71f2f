// The short way from source to target, for whole and ordinary blocks whose scale follows from their
// largest magnitude. It reads them once for the scales and again to round, and copies nothing to a
// tile, which halves the instructions.
#pragma once

#include "rounders.h"

// Returns false, with nothing written, if the span needs the general way.
using Direct = bool (*)(Buffer source, Buffer target, const Job&, const Span&);

__attribute__((noinline))  // one copy serves every type and rounder
inline bool ordinary_scales(Ints* largest, int tiles, const Job& job, int64_t first_block,
                            Scales* scales) {
  for (int t = 0; t < tiles; ++t) {
    const Ranges ranges = ranges_from(largest[t], job, first_block + t * kLanes, kLanes);
    scales[t] = scales_of(nullptr, job, ranges);
    if (!is_ordinary(ranges, scales[t], job)) return false;
  }
  return true;
}

template <int I> constexpr int within_four(int i) { return (i & ~3) + I; }
// The other run of 4 in a run of 8, among the lanes that `largest_of_each<2>` gives.
constexpr int partner(int i) { return i ^ (kLanes > 4 ? 4 : 1); }

constexpr int kLine = 16;  // the fp32 values of a cache line

// Quantizes blocks that follow each other in memory. Blocks of one cache line are `Short`: loops
// over so few values would take a third of the instructions.
template <class In, class Out, class R, bool Short>
bool along_rows(Buffer source, Buffer target, const Job& job, const Span& span) {
  const auto* from = reinterpret_cast<const typename In::Scalar*>(source.address) + span.start;
  auto* to = reinterpret_cast<typename Out::Scalar*>(target.address) + span.start;
  const int64_t size = Short ? kLine : job.size, ahead = span.next - span.start;
  const int tiles = span.tiles;
  Ints largest[kMaxGroup];
  Scales scales[kMaxGroup];
  for (int t = 0; t < tiles; ++t) {
    auto at = [&](int block, int64_t k) FLATTENED {
      return magnitude_bits(load<In>(from + (t * kLanes + block) * size + k));
    };
    Ints each[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) each[i] = at(i, 0);
    for (int64_t k = kLanes; k < size; k += kLanes) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) each[i] = greater(each[i], at(i, k));
    }
    largest[t] = largest_of_each(each);
  }
  if (!ordinary_scales(largest, tiles, job, span.first_block, scales)) return false;

  const R round(job);
  Words position = lane_numbers() + uint32_t(span.start);
  auto next = [&](int vector, Floats step, Floats inverse) FLATTENED {
    if (vector * kLanes % kLine == 0) {
      __builtin_prefetch(from + ahead, 0, 2);
      __builtin_prefetch(to + ahead, 1, 2);
    }
    store<Out>(to, round(load<In>(from), step, inverse, position));
    from += kLanes, to += kLanes, position += kLanes;
  };
  for (int t = 0; t < tiles; ++t) {
#pragma GCC unroll 2
    for (int i = 0; i < kLanes; ++i) {
      const Floats step = splat(scales[t].step[i]), inverse = splat(scales[t].inverse[i]);
      for (int64_t k = 0; k < size && !kHasDoublings<R>; k += kLine) {
#pragma GCC unroll 4
        for (int j = 0; j < kLine / kLanes; ++j) next(j, step, inverse);
      }
      for (int64_t k = 0; k < size && kHasDoublings<R>; k += 4 * kLanes) {
        Ints each[4];
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) each[j] = magnitude_bits(load<In>(from + j * kLanes));
        const Ints fours = largest_of_each<2>(each);
        const Scales s = with_doublings(step, inverse, fours, greater(fours, shuffle<partner>(fours)));
        next(0, shuffle<within_four<0>>(s.step), shuffle<within_four<0>>(s.inverse));
        next(1, shuffle<within_four<1>>(s.step), shuffle<within_four<1>>(s.inverse));
        next(2, shuffle<within_four<2>>(s.step), shuffle<within_four<2>>(s.inverse));
        next(3, shuffle<within_four<3>>(s.step), shuffle<within_four<3>>(s.inverse));
      }
    }
  }
  return true;
}

// Quantizes blocks that stand side by side, walking them a row at a time.
template <class In, class Out, class R>
bool down_columns(Buffer source, Buffer target, const Job& job, const Span& span) {
  const auto* from = reinterpret_cast<const typename In::Scalar*>(source.address) + span.start;
  auto* to = reinterpret_cast<typename Out::Scalar*>(target.address) + span.start;
  const int64_t size = job.size, cols = span.cols, ahead = span.next - span.start;
  const int tiles = span.tiles;
  auto at = [&](int64_t row, int t) FLATTENED { return load<In>(from + row * cols + t * kLanes); };
  Ints largest[kMaxGroup];
  Scales scales[kMaxGroup], runs[kHasDoublings<R> ? 2 * kMaxGroup : 1];
  std::fill_n(largest, tiles, Ints{});
  for (int64_t row = 0; row < size; row += 4) {
    for (int t = 0; t < tiles; ++t) {
      Ints top = largest[t];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) top = greater(top, magnitude_bits(at(row + j, t)));
      largest[t] = top;
    }
  }
  if (!ordinary_scales(largest, tiles, job, span.first_block, scales)) return false;

  const R round(job);
  for (int64_t row = 0; row < size; ++row) {
    for (int t = 0; kHasDoublings<R> && row % 8 == 0 && t < tiles; ++t) {
      for_each_four(0, 8, scales[t], [&](int64_t k) FLATTENED { return at(row + k, t); },
                    [&](int64_t k, int64_t, Floats step, Floats inverse) FLATTENED {
                      Scales& run = runs[k / 4 * tiles + t];
                      run.step = step, run.inverse = inverse;
                    });
    }
    const Scales* s = kHasDoublings<R> ? runs + row / 4 % 2 * tiles : scales;
    Words position = lane_numbers() + uint32_t(span.start + row * cols);
    for (int t = 0; t < tiles; ++t, position += kLanes) {
      const int64_t offset = row * cols + t * kLanes;
      __builtin_prefetch(from + offset + ahead, 0, 2);
      __builtin_prefetch(to + offset + kRowsAhead * cols, 1, 2);
      store<Out>(to + offset, round(at(row, t), s[t].step, s[t].inverse, position));
    }
  }
  return true;
}

// Returns the `Direct` function for this job, or null if it needs the general way.
inline Direct direct_function(Buffer source, Buffer target, const Job& job, const Layout& layout) {
  const Format& f = job.format;
  const bool columns = layout.block_cols == 1;
  if (f.measure != kLargest || f.four_over_six || job.size % (columns ? 4 : kLine)) return nullptr;
  Direct found = nullptr;
  auto choose = [&](auto in, auto out) {
    with_rounder(job, [&](auto round) {
      using In = decltype(in);
      using Out = decltype(out);
      using R = decltype(round);
      found = columns ? down_columns<In, Out, R> : along_rows<In, Out, R, false>;
      if constexpr (!kHasDoublings<R>) {
        if (!columns && job.size == kLine) found = along_rows<In, Out, R, true>;
      }
    });
  };
  if (source.dtype == 0 && target.dtype == 0) choose(Fp32{}, Fp32{});
  if (source.dtype == 0 && target.dtype == 1) choose(Fp32{}, Bf16{});
  if (source.dtype == 1 && target.dtype == 1) choose(Bf16{}, Bf16{});
  return found;
}
