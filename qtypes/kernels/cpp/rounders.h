// Quantizing and dequantizing one vector of an ordinary tile, in as few steps as each common kind
// of format allows. Each gives the bits that `round_to` would.
#pragma once

#include <type_traits>

#include "scales.h"

// `Divide` is false where the format encodes with x * inverse.
template <bool Divide> struct Rounder {
  Element e;
  uint32_t keys[2];
  explicit Rounder(const Job& job) : e(job.format.element), keys{job.keys[0], job.keys[1]} {}
  static INLINE Floats scaled(Floats x, Floats step, Floats inverse) {
    return Divide ? x / step : x * inverse;
  }
};

template <bool Divide> struct FloatToEven : Rounder<Divide> {
  using Rounder<Divide>::Rounder;
  INLINE Floats operator()(Floats x, Floats step, Floats inverse, Words) const {
    return round_small_to_even(this->scaled(x, step, inverse), this->e) * step;
  }
};

// Rounds to an element without a sign bit, whose spacing is the same throughout.
template <bool Divide> struct IntegerToEven : Rounder<Divide> {
  using Rounder<Divide>::Rounder;
  INLINE Floats operator()(Floats x, Floats step, Floats inverse, Words) const {
    const Element& e = this->e;
    const Floats shift = (Floats)splat((e.emin + 127 + 23 - e.mantissa) << 23 | 1 << 22);
    return ((clamp(this->scaled(x, step, inverse), e.lowest, e.highest) + shift) - shift) * step;
  }
};

template <bool Divide> struct FloatAtRandom : Rounder<Divide> {
  using Rounder<Divide>::Rounder;
  INLINE Floats operator()(Floats x, Floats step, Floats inverse, Words position) const {
    const Element& e = this->e;
    x = this->scaled(x, step, inverse);
    const Floats size = lesser(magnitude(x), splat(e.highest));
    const Ints binade = greater((Ints)size & kInfinityBits, splat((e.emin + 127) << 23));
    const Ints spacing = binade - (e.mantissa << 23);
    const Floats steps = size * (Floats)((254 << 23) - spacing);
    const Ints whole = __builtin_convertvector(steps, Ints);
    const Ints up = steps - to_floats(whole) > uniform(position + this->keys[0], this->keys[1]);
    return with_sign(to_floats(whole - up) * (Floats)spacing, x) * step;  // `up` is 0 or -1
  }
};

// `hifx` elements are evenly spaced, so the spacing folds into the scales, once for several vectors.
struct HiFloat : Rounder<false> {
  using Rounder::Rounder;
  INLINE Floats operator()(Floats x, Floats step, Floats inverse, Words) const {
    const Floats units = power_of_two(splat(e.mantissa)), spacing = power_of_two(splat(-e.mantissa));
    const Floats steps = lesser(magnitude(x) * (inverse * units), units * e.highest);
    return with_sign(truncate(steps + kBelowHalf) * (step * spacing), x);
  }
};

template <class R> constexpr bool kHasDoublings = std::is_same_v<R, HiFloat>;

// Calls f(rounder), and returns whether this format has one.
template <class F> bool with_rounder(const Job& job, F f) {
  const Format& format = job.format;
  const Element& e = format.element;
  if (!format.quantizes || format.elementwise || e.highest >= 0x1p100f) return false;
  if (format.has_doublings) return !format.stochastic && (f(HiFloat(job)), true);
  if (e.grid != kEven || format.measure == kBothEnds) return false;
  if (format.stochastic && !e.sign_bit) return false;
  auto choose = [&](auto divide) {
    if (format.stochastic) return f(FloatAtRandom<divide>(job));
    return e.sign_bit ? f(FloatToEven<divide>(job)) : f(IntegerToEven<divide>(job));
  };
  format.multiplies ? choose(std::false_type{}) : choose(std::true_type{});
  return true;
}

// Calls f(begin, end, step, inverse) on each run of 4 in a `hifx` tile, whose vector k is at(k).
template <class At, class F>
INLINE void for_each_four(int64_t begin, int64_t end, const Scales& block, At at, F f) {
  for (int64_t k = begin; k < end; k += 8) {
    Ints fours[2];
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      auto size = [&](int i) FLATTENED { return magnitude_bits(at(k + 4 * half + i)); };
      fours[half] = greater(greater(size(0), size(1)), greater(size(2), size(3)));
    }
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Scales s = with_doublings(block.step, block.inverse, fours[half], greater(fours[0], fours[1]));
      f(k + 4 * half, k + 4 * half + 4, s.step, s.inverse);
    }
  }
}
