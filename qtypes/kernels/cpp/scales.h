// The ranges and scales of one tile: rules.py and reference.py, operation for operation.
#pragma once

#include "format.h"
#include "sums.h"
#include "tiles.h"

struct Job {
  Format format;
  int64_t size;  // the number of values in a block
  const float *whole_range, *block_ranges;
  const uint32_t* offsets;  // how far each value lies from its block's first, for the noise
  uint32_t keys[2];
  float top;   // the output type's largest value
  float gain;  // NVFP4's global scale
};

struct Ranges {
  Floats main, negative;  // `negative` is for kBothEnds alone
  Ints broken;
};

struct Scales {
  Floats step, inverse, shift;  // the last is the zero point or the offset, if there is one
};

// Returns the job's block ranges if it has any, or else the measured `largest` magnitudes.
INLINE Ranges ranges_from(Ints largest, const Job& job, int64_t first_block, int lanes) {
  Ranges r{(Floats)largest, Floats{}, Ints{}};
  if (job.block_ranges) {
    const int width = job.format.measure == kBothEnds ? 2 : 1;
    const float* given = job.block_ranges + first_block * width;
    if (width == 1) r.main = load<Fp32>(given, lanes);
    for (int i = 0; width == 2 && i < lanes; ++i) {
      r.main[i] = given[2 * i], r.negative[i] = given[2 * i + 1];
    }
    largest = greater(largest, greater(magnitude_bits(r.main), magnitude_bits(r.negative)));
  }
  r.broken = largest >= kInfinityBits;
  return r;
}

INLINE Ranges ranges_of(const Floats* tile, const Job& job, const Place& place) {
  const Format& f = job.format;
  if (f.elementwise) {
    Ranges r{};
    if (job.whole_range) r.main = splat(job.whole_range[0]);
    if (f.measure == kBothEnds) r.negative = splat(job.whole_range[1]);
    return r;
  }
  Ints largest{};
#pragma GCC unroll 4
  for (int64_t k = 0; k < job.size; ++k) largest = greater(largest, magnitude_bits(tile[k]));

  Ranges r = ranges_from(largest, job, place.first_block, place.lanes);
  if (job.block_ranges) return r;
  if (f.measure == kBothEnds) {
    r.main = Floats{};
    for (int64_t k = 0; k < job.size; ++k) {
      r.main = greater(tile[k], r.main), r.negative = greater(-tile[k], r.negative);
    }
  } else if (f.measure == kMean) {
    r.main = mean_magnitude(tile, job.size, largest);
  } else if (f.measure == kSigned) {  // the first value of the largest magnitude
    for (int64_t k = job.size; k--;) r.main = magnitude_bits(tile[k]) == largest ? tile[k] : r.main;
    r.main += 0.0f;
  }
  return r;
}

INLINE Floats nvfp4_step(Floats range, float divisor, const Job& job) {
  return round_small_to_even(job.gain * (range / divisor), job.format.scale_element) / job.gain;
}

inline Floats better_step(const Floats* tile, const Job& job, Floats range, Floats six, Floats four) {
  const Ints exponent = greater(127 - (magnitude_bits(range) >> 23), splat(-126));
  const Floats unit = power_of_two(exponent);
  Floats error[2];
  for (int i = 0; i < 2; ++i) {
    Floats step = i ? four : six;
    error[i] = folded_sum(job.size, [&](int64_t k) {
      Floats scaled = step == 0.0f ? Floats{} : tile[k] / step;
      Floats miss = (round_to(scaled, job.format.element) * step - tile[k]) * unit;
      return miss * miss;
    });
  }
  return error[1] < error[0] ? four : six;
}

INLINE Floats as_stored(Floats x, const Format& f) {
  if (f.scale_type == kScaleFp32) return x;
  return f.scale_type == kScaleBf16 ? round_to(x, kBf16) : round_to(x, kFp16);
}

INLINE Scales scales_of(const Floats* tile, const Job& job, const Ranges& r) {
  const Format& f = job.format;
  Scales s{splat(1.0f), splat(1.0f), Floats{}};
  switch (f.rule) {
    case kNone:
      break;
    case kPow2: {
      Words bits = (Words)(f.rceil ? r.main / f.element.highest : r.main);
      Ints biased = (Ints)bits <= 1 << 22 ? Ints{} : (Ints)((bits + f.exponent_carry) >> 23);
      Ints exponent = clamp(biased - 127 - f.exponent_offset, f.exponent_lowest, f.exponent_highest);
      s.step = (Floats)greater((Ints)power_of_two(exponent), splat(1 << 22));
      s.inverse = (Floats)greater((Ints)power_of_two(-exponent), splat(1 << 22));
      break;
    }
    case kNvfp4:
      s.step = nvfp4_step(r.main, f.divisor, job);
      if (f.four_over_six) s.step = better_step(tile, job, r.main, s.step, nvfp4_step(r.main, 4.0f, job));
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
    case kGiven:
      s.step = r.main, s.shift = r.negative;
      break;
    case kFree:
    case kAffine:
      s.step = as_stored(lesser(r.main + r.negative, splat(kFp32Max)) / f.divisor, f);
      if (f.has_offset) {
        s.shift = as_stored(r.negative, f);
      } else if (f.measure == kBothEnds) {
        Floats zero = s.step == 0.0f ? Floats{} : f.element.lowest + r.negative / s.step;
        s.shift = round_to(zero, f.element);
      }
  }
  return s;
}

// Nearly every tile needs none of the care for zero, huge and non-finite blocks.
INLINE bool is_ordinary(const Ranges& r, const Scales& s, const Job& job) {
  const Element& e = job.format.element;
  const float reach = std::max(e.highest, -e.lowest) * (job.format.has_doublings ? 4 : 1);
  return !any(r.broken | (s.step == 0.0f) | (magnitude(s.step) * reach > job.top));
}

// `hifx`: the doublings of runs of 4, from their largest magnitudes and those of their runs of 8.
INLINE Scales with_doublings(Floats step, Floats inverse, Ints four, Ints eight) {
  constexpr int32_t kTwice = 1 << 23;  // what a doubling adds to the bits of a normal number
  const Ints by_eight = ((Floats)eight * inverse >= 4.0f) & kTwice;
  const Ints by_four = ((Floats)four * inverse >= (Floats)((Ints)splat(2.0f) + by_eight)) & kTwice;
  const Ints both = by_eight + by_four;
  return {(Floats)((Ints)step + both), (Floats)((Ints)inverse - both), Floats{}};
}
