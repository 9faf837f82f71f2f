// Formats, and the arithmetic of elements.py, noise.py and hadamard.py, operation for operation.
#pragma once

#include "simd.h"

enum Grid : int32_t { kEven, kAway, kUp, kTapered, kListed };
enum Rule : int32_t { kNone, kPow2, kNvfp4, kHifx, kGgml, kFree, kAffine, kGiven };  // `ScaleRule.kernel`
enum Measure : int32_t { kLargest, kSigned, kBothEnds, kMean };
enum ScaleType : int32_t { kScaleFp32, kScaleBf16, kScaleFp16 };

struct Element {
  Grid grid;
  int32_t sign_bit, mantissa, emin;
  float lowest, highest;
};

struct Listed {
  int32_t count;
  float values[256];
};

// A number format. `_format_struct` in cpu.py packs these fields in this order.
struct Format {
  int32_t quantizes;  // 0: rotate only
  Rule rule;          // only `scales_of` asks for it; all else goes by the next three
  Measure measure;
  int32_t multiplies, has_doublings, has_offset, elementwise, stochastic, four_over_six;
  ScaleType scale_type;
  int32_t rceil, exponent_carry, exponent_offset, exponent_lowest, exponent_highest;
  Element element, scale_element;
  float divisor, tensor_top;
  Listed listed;
};

constexpr float kBelowHalf = 0x1.fffffep-2f;  // adding 0.5 would round the float below 0.5 up
constexpr Element kE6M2{kEven, 1, 2, -48, -49152.0f, 49152.0f};
constexpr Element kFp16{kEven, 1, 10, -14, -kFp16Max, kFp16Max};
constexpr Element kBf16{kEven, 1, 7, -126, -kBf16Max, kBf16Max};

template <bool Stochastic> INLINE Floats round_to_table(Floats x, const Listed& listed, Floats noise) {
  const float* table = listed.values;
  Floats below = splat(table[0]), above = splat(table[1]);
  for (int i = 1; i < listed.count - 1; ++i) {
    below = x >= table[i] ? splat(table[i]) : below;
    above = x >= table[i] ? splat(table[i + 1]) : above;
  }
  if (Stochastic) return (x - below) / (above - below) > noise ? above : below;
  return x > (below + above) * 0.5f ? above : below;
}

template <Grid G = kEven, bool Stochastic = false>
INLINE Floats round_to(Floats x, const Element& e, Floats noise = Floats{},
                       const Listed* listed = nullptr) {
  x = clamp(x, e.lowest, e.highest);
  if constexpr (G == kListed) return round_to_table<Stochastic>(x, *listed, noise);
  if (G == kUp && !Stochastic) return truncate(x + (0.5f - e.lowest)) + e.lowest;

  Ints binade = greater((Ints)x & kInfinityBits, splat((e.emin + 127) << 23));
  Ints mantissa = splat(e.mantissa);
  if (G == kTapered) {
    Ints exponent = (binade >> 23) - 127, size = greater(exponent, -exponent);
    mantissa = -((size <= 3) + (size <= 7) + (size <= 15));
  }
  Floats steps = magnitude(x) * (Floats)(kInfinityBits - binade) * power_of_two(mantissa - 1);
  if (G == kEven && !Stochastic) {
    steps = (steps + 0x1p23f) - 0x1p23f;
  } else if (!Stochastic) {
    steps = truncate(steps + kBelowHalf);
  } else {
    Floats whole = truncate(steps);
    steps = steps - whole > noise ? whole + 1.0f : whole;
  }
  Floats size = steps * power_of_two(-mantissa) * (Floats)binade;
  // Adding -0 changes nothing; adding +0 turns an integer's -0 into +0.
  return with_sign(size, x) + splat(e.sign_bit ? -0.0f : 0.0f);
}

// `round_to<kEven>` in fewer steps, for a small element with a sign bit. Next to the shift, fp32's
// spacing is the element's.
INLINE Floats round_small_to_even(Floats x, const Element& e) {
  Floats size = lesser(magnitude(x), splat(e.highest));
  Ints binade = greater((Ints)size & kInfinityBits, splat((e.emin + 127) << 23));
  Floats shift = (Floats)(binade + ((23 - e.mantissa) << 23));
  return with_sign((size + shift) - shift, x);
}

// `counter` is the position plus the first key.
INLINE Floats uniform(Words counter, uint32_t key) {
  Words h = (counter ^ counter >> 16) * 0x21F0AAADu;
  h = (h ^ h >> 15 ^ key) * 0x735A2D97u;
  return to_floats((Ints)((h ^ h >> 15) >> 8)) * 0x1p-24f;
}

inline void rotate(Floats* tile, int64_t size, int signs) {
  float factor[16];
  for (int i = 0; i < 16; ++i) factor[i] = signs >> i & 1 ? -0.25f : 0.25f;
  for (Floats* run = tile; run + 16 <= tile + size; run += 16) {
    Floats v[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) v[i] = run[i] * factor[i];
#pragma GCC unroll 4
    for (int level = 0; level < 4; ++level) {
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) {
        if (i >> level & 1) continue;
        Floats a = v[i], b = v[i | 1 << level];
        v[i] = a + b, v[i | 1 << level] = a - b;
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) run[i] = v[i];
  }
}
