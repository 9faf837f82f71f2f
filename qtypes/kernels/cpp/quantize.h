// Quantizes one tile in place, whatever its format and its values.
#pragma once

#include "rounders.h"

// Rounds a tile of any values as reference.py does, operation for operation.
template <Grid G, bool Stochastic>
void round_with_care(Floats* __restrict tile, const Job& job, const Place& place,
                     const Ranges& ranges, const Scales& scales) {
  const Format& f = job.format;
  const Element element = f.element;
  const bool elementwise = f.elementwise;
  const bool multiply = f.multiplies;
  // Adding -0 and subtracting +0 change nothing.
  const bool has_zero = f.measure == kBothEnds && !f.has_offset;
  const Floats zero_in = has_zero ? scales.shift : splat(-0.0f), zero_out = has_zero ? scales.shift : Floats{};
  const Floats offset_in = f.has_offset ? scales.shift : splat(-0.0f);
  const Floats offset_out = f.has_offset ? scales.shift : Floats{};
  const Ints live = scales.step != 0.0f, broken_block = ranges.broken;
  const float top = job.top;
  const Words counter = Stochastic ? place.starts() + job.keys[0] : Words{};
  const uint32_t key = job.keys[1], *offsets = job.offsets;

  auto round_run = [&](int64_t begin, int64_t end, Floats step, Floats inverse) FLATTENED {
    for (int64_t k = begin; k < end; ++k) {
      Floats x = tile[k], noise = Stochastic ? uniform(counter + offsets[k], key) : Floats{};
      Floats shifted = x + offset_in;
      Floats scaled = (Floats)((Ints)(multiply ? shifted * inverse : shifted / step) & live) + zero_in;
      Floats rounded = round_to<G, Stochastic>(scaled, element, noise, &f.listed);
      Floats y = clamp((rounded - zero_out) * step - offset_out, -top, top);
      Ints broken = elementwise ? magnitude_bits(x) >= kInfinityBits : broken_block;
      tile[k] = (Floats)(((Ints)y & ~broken) | (kNanBits & broken));
    }
  };
  if (G != kAway || !f.has_doublings) return round_run(0, job.size, scales.step, scales.inverse);
  for_each_four(0, job.size, scales, [&](int64_t k) { return tile[k]; }, round_run);
}

template <class R>
void round_ordinary(Floats* __restrict tile, const Job& job, const Place& place, const Ranges&,
                    const Scales& scales) {
  const R round(job);
  const Words starts = place.starts();
  const uint32_t* offsets = job.offsets;
  auto round_run = [&](int64_t begin, int64_t end, Floats step, Floats inverse) FLATTENED {
#pragma GCC unroll 4
    for (int64_t k = begin; k < end; ++k) tile[k] = round(tile[k], step, inverse, starts + offsets[k]);
  };
  if (!kHasDoublings<R>) return round_run(0, job.size, scales.step, scales.inverse);
  for_each_four(0, job.size, scales, [&](int64_t k) { return tile[k]; }, round_run);
}

class TileQuantizer {
 public:
  explicit TileQuantizer(const Job& job) : job_(job) {
    const Grid grid = job.format.element.grid;
    careful_ = job.format.stochastic ? kByGrid<true>[grid] : kByGrid<false>[grid];
    with_rounder(job, [&](auto round) { ordinary_ = round_ordinary<decltype(round)>; });
  }

  void operator()(Floats* tile, const Place& place) const {
    if (!job_.format.quantizes) return;
    (*this)(tile, place, ranges_of(tile, job_, place));
  }

  void operator()(Floats* tile, const Place& place, const Ranges& ranges) const {
    const Scales scales = scales_of(tile, job_, ranges);
    const bool ordinary = ordinary_ && is_ordinary(ranges, scales, job_);
    (ordinary ? ordinary_ : careful_)(tile, job_, place, ranges, scales);
  }

 private:
  using Round = void (*)(Floats*, const Job&, const Place&, const Ranges&, const Scales&);
  template <bool Stochastic>
  static constexpr Round kByGrid[] = {
      round_with_care<kEven, Stochastic>, round_with_care<kAway, Stochastic>,
      round_with_care<kUp, Stochastic>, round_with_care<kTapered, Stochastic>,
      round_with_care<kListed, Stochastic>};

  const Job& job_;
  Round careful_, ordinary_ = nullptr;
};
