// Quantizes one tile in place: scales.py and reference.py, operation for operation.
#pragma once

#include "format.h"
#include "tiles.h"

struct Job {
  Format format;
  int64_t size;  // of a block
  const float *whole_range, *block_ranges;
  const uint32_t* offsets;  // of a block's values from its first, for the noise
  uint32_t keys[2];
  float top;   // the output type's largest value
  float gain;  // NVFP4's tensor scale
};

struct Ranges {
  Floats main, negative;  // `negative` is for kMinMax alone
  Ints broken;
};

struct Scales {
  Floats step, inverse, zero;
};

INLINE Ranges ranges_of(const Floats* tile, const Job& job, const Place& place) {
  const Format& f = job.format;
  Ranges r{};
  if (f.elementwise) {
    if (job.whole_range) r.main = splat(job.whole_range[0]);
    if (f.rule == kMinMax) r.negative = splat(job.whole_range[1]);
    return r;
  }
  Ints largest{};
#pragma GCC unroll 4
  for (int64_t k = 0; k < job.size; ++k) largest = greater(largest, magnitude_bits(tile[k]));

  if (job.block_ranges) {
    const int width = f.rule == kMinMax ? 2 : 1;
    const float* given = job.block_ranges + place.first_block * width;
    if (width == 1) r.main = load<Fp32>(given, place.lanes);
    for (int i = 0; width == 2 && i < place.lanes; ++i) {
      r.main[i] = given[2 * i], r.negative[i] = given[2 * i + 1];
    }
    largest = greater(largest, greater(magnitude_bits(r.main), magnitude_bits(r.negative)));
  } else if (f.rule == kMinMax) {
    for (int64_t k = 0; k < job.size; ++k) {
      r.main = greater(tile[k], r.main), r.negative = greater(-tile[k], r.negative);
    }
  } else if (f.rule == kMean) {
    Doubles total{};
    for (int64_t k = 0; k < job.size; ++k) {
      total += __builtin_convertvector(magnitude(tile[k]), Doubles);
    }
    r.main = __builtin_convertvector(total / double(job.size), Floats);
  } else if (f.divisor < 0) {  // the first value of the largest magnitude
    for (int64_t k = job.size; k--;) r.main = magnitude_bits(tile[k]) == largest ? tile[k] : r.main;
    r.main += 0.0f;
  } else {
    r.main = (Floats)largest;
  }
  r.broken = largest >= kInfinityBits;
  return r;
}

INLINE Floats nvfp4_step(Floats range, float divisor, const Job& job) {
  return round_small_to_even(job.gain * (range / divisor), kE4M3) / job.gain;
}

inline Floats better_step(const Floats* tile, const Job& job, Floats six, Floats four) {
  Doubles error[2] = {};
  for (int i = 0; i < 2; ++i) {
    Floats step = i ? four : six;
    for (int64_t k = 0; k < job.size; ++k) {
      Floats scaled = step == 0.0f ? Floats{} : tile[k] / step;
      Floats miss = round_to(scaled, job.format.element) * step - tile[k];
      error[i] += __builtin_convertvector(miss, Doubles) * __builtin_convertvector(miss, Doubles);
    }
  }
  for (int i = 0; i < kLanes; ++i) six[i] = error[1][i] < error[0][i] ? four[i] : six[i];
  return six;
}

INLINE Scales scales_of(const Floats* tile, const Job& job, const Ranges& r) {
  const Format& f = job.format;
  Scales s{splat(1.0f), splat(1.0f), splat(-0.0f)};
  switch (f.rule) {
    case kNone:
      break;
    case kPow2: {
      Words bits = (Words)(f.rceil ? r.main / f.element.highest : r.main);
      Ints biased = (Ints)bits <= 1 << 22 ? Ints{} : (Ints)((bits + f.exponent_carry) >> 23);
      Ints exponent = clamp(biased - 127 - f.exponent_offset, -f.exponent_limit, f.exponent_limit);
      s.step = (Floats)greater((Ints)power_of_two(exponent), splat(1 << 22));
      s.inverse = (Floats)greater((Ints)power_of_two(-exponent), splat(1 << 22));
      break;
    }
    case kNvfp4:
      s.step = nvfp4_step(r.main, f.divisor, job);
      if (f.four_over_six) s.step = better_step(tile, job, s.step, nvfp4_step(r.main, 4.0f, job));
      break;
    case kHifx:
      s.step = round_to(greater(round_to(r.main * 0.142578125f, kBf16), splat(0x1p-48f)), kE6M2);
      s.inverse = round_to(1.0f / s.step, kBf16);
      break;
    case kGgml: {
      Floats exact = clamp(r.main / f.divisor, -kFp16Max, kFp16Max);
      s.step = round_to(exact, kFp16), s.inverse = 1.0f / exact;
      break;
    }
    default:
      s.step = lesser(r.main + r.negative, splat(kFp32Max)) / f.divisor;
      if (f.scale_type == kScaleBf16) s.step = round_to(s.step, kBf16);
      if (f.scale_type == kScaleFp16) s.step = round_to(s.step, kFp16);
      if (f.rule == kMinMax) {
        Floats zero = s.step == 0.0f ? Floats{} : f.element.lowest + r.negative / s.step;
        s.zero = round_to(zero, f.element);
      }
  }
  return s;
}

template <Grid G, bool Stochastic>
void quantize_tile(Floats* __restrict tile, const Job& job, const Place& place) {
  const Format& f = job.format;
  const Element element = f.element;
  const Ranges ranges = ranges_of(tile, job, place);
  const Scales scales = scales_of(tile, job, ranges);
  const bool elementwise = f.elementwise;
  const bool multiply = f.rule <= kPow2 || (!Stochastic && (f.rule == kHifx || f.rule == kGgml));
  const Floats zero_out = f.rule == kMinMax ? scales.zero : Floats{};
  const Ints live = scales.step != 0.0f;
  const float top = job.top;

  // Nearly every tile needs none of the care for zero, huge and non-finite blocks.
  const float reach = std::max(element.highest, -element.lowest) * (f.rule == kHifx ? 4 : 1);
  const bool ordinary = !elementwise && f.rule != kMinMax && element.highest < 0x1p100f &&
                        !any(ranges.broken | ~live | (magnitude(scales.step) * reach > top));
  const Words counter = Stochastic ? place.starts() + job.keys[0] : Words{};
  const uint32_t key = job.keys[1], *offsets = job.offsets;

  auto round_run = [&](int64_t begin, int64_t end, Floats step, Floats inverse) FLATTENED {
    auto noise = [&](int64_t k) { return Stochastic ? uniform(counter + offsets[k], key) : Floats{}; };
    auto round_ordinary = [&](auto scale) FLATTENED {
#pragma GCC unroll 4
      for (int64_t k = begin; k < end; ++k) {
        Floats x = scale(tile[k]);
        tile[k] = step * (G == kEven && !Stochastic
                              ? round_small_to_even(x, element)
                              : round_to<G, Stochastic>(x, element, noise(k), f.table));
      }
    };
    if (ordinary && multiply) return round_ordinary([&](Floats x) { return x * inverse; });
    if (ordinary) return round_ordinary([&](Floats x) { return x / step; });
    for (int64_t k = begin; k < end; ++k) {
      Floats x = tile[k];
      Floats scaled = (Floats)((Ints)(multiply ? x * inverse : x / step) & live) + scales.zero;
      Floats rounded = round_to<G, Stochastic>(scaled, element, noise(k), f.table);
      Floats y = clamp((rounded - zero_out) * step, -top, top);
      Ints broken = elementwise ? magnitude_bits(x) >= kInfinityBits : ranges.broken;
      tile[k] = (Floats)(((Ints)y & ~broken) | (kNanBits & broken));
    }
  };

  if (G != kAway || f.rule != kHifx) return round_run(0, job.size, scales.step, scales.inverse);
  for (int k = 0; k < 64; k += 8) {
    Floats fours[2];
    for (int half = 0; half < 2; ++half) {
      const Floats* v = tile + k + 4 * half;
      Ints largest = greater(greater(magnitude_bits(v[0]), magnitude_bits(v[1])),
                             greater(magnitude_bits(v[2]), magnitude_bits(v[3])));
      fours[half] = (Floats)largest * scales.inverse;
    }
    Ints by_eight = greater(fours[0], fours[1]) >= 4.0f ? splat(1) : Ints{};
    for (int half = 0; half < 2; ++half) {
      Ints doublings = fours[half] >= power_of_two(by_eight + 1) ? by_eight + 1 : by_eight;
      round_run(k + 4 * half, k + 4 * half + 4, scales.step * power_of_two(doublings),
                scales.inverse * power_of_two(-doublings));
    }
  }
}

using TileFunction = void (*)(Floats*, const Job&, const Place&);

template <bool Stochastic> TileFunction tile_function(Grid grid) {
  constexpr TileFunction by_grid[] = {
      quantize_tile<kEven, Stochastic>, quantize_tile<kAway, Stochastic>,
      quantize_tile<kUp, Stochastic>, quantize_tile<kTapered, Stochastic>,
      quantize_tile<kNormal, Stochastic>};
  return by_grid[grid];
}
