// Vectors of the widest size that the build targets, in the compiler's portable vector syntax.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define FLATTENED __attribute__((always_inline))
#define INLINE inline FLATTENED

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // SSE2 and NEON
#endif

// A C-style cast between vectors of one size keeps the bits.
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int64_t Longs __attribute__((vector_size(8 * kLanes)));

constexpr int32_t kInfinityBits = 0x7F800000;
constexpr int32_t kNanBits = 0x7FC00000;
constexpr float kFp32Max = 3.40282347e38f;
constexpr float kBf16Max = 3.38953139e38f;
constexpr float kFp16Max = 65504.0f;

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x + Ints{}; }
template <class V> INLINE V lesser(V a, V b) { return a < b ? a : b; }
template <class V> INLINE V greater(V a, V b) { return a > b ? a : b; }
template <class V, class T> INLINE V clamp(V x, T low, T high) {
  return lesser(greater(x, splat(low)), splat(high));
}
// Magnitudes order like their bits, with infinity and NaN on top.
INLINE Ints magnitude_bits(Floats x) { return (Ints)x & 0x7FFFFFFF; }
INLINE Floats magnitude(Floats x) { return (Floats)magnitude_bits(x); }
INLINE Floats with_sign(Floats size, Floats of) { return (Floats)((Ints)size | ((Ints)of & INT32_MIN)); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats truncate(Floats x) { return to_floats(__builtin_convertvector(x, Ints)); }
INLINE Floats power_of_two(Ints exponent) { return (Floats)((exponent + 127) << 23); }

INLINE Words lane_numbers() {
  Words numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

INLINE bool any(Ints mask) {
  uint64_t words[kLanes / 2], all = 0;
  std::memcpy(words, &mask, sizeof mask);
  for (uint64_t word : words) all |= word;
  return all != 0;
}

// Lane i of the result is lane Pick(i) of `a` and `b` joined.
template <int (*Pick)(int), class V, size_t... I>
INLINE V shuffle(V a, V b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick(I)...});
#endif
}

template <int (*Pick)(int), class V> INLINE V shuffle(V a) {
  return shuffle<Pick>(a, a, std::make_index_sequence<kLanes>());
}

// Lane i of the result is lane index[i] of `a`.
template <class V> INLINE V permute(V a, Ints index) {
#if defined(__clang__)
  V found;
  for (int i = 0; i < kLanes; ++i) found[i] = a[index[i] & (kLanes - 1)];
  return found;
#else
  return __builtin_shuffle(a, index);
#endif
}

INLINE Floats gather(const float* table, Ints index) {
#if defined(__AVX512F__)
  return (Floats)_mm512_mask_i32gather_ps(__m512{}, 0xFFFF, (__m512i)index, table, 4);
#elif defined(__AVX2__)
  return (Floats)_mm256_i32gather_ps(table, (__m256i)index, 4);
#else
  return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

// Half of `a` and half of `b`, in patterns that take one instruction. A stride of 4 or more swaps
// off-diagonal squares of that size. Strides 2 and 1 both interleave within each run of 4.
template <int Stride, bool Upper> constexpr int pick(int i) {
  if (Stride < 4) return (i & ~3) + Upper * 2 + (i >> 1 & 1) + (i & 1) * kLanes;
  return (i & Stride ? kLanes + i - Stride : i) + Upper * Stride;
}

template <int Stride, bool Upper, class V> INLINE V exchange(V a, V b) {
  return shuffle<pick<Stride, Upper>>(a, b, std::make_index_sequence<kLanes>());
}

// Transposes kLanes vectors.
template <int Stride = kLanes / 2> INLINE void transpose(Floats* v) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Stride) continue;
    Floats a = v[i], b = v[i + Stride];
    v[i] = exchange<Stride, false>(a, b), v[i + Stride] = exchange<Stride, true>(a, b);
  }
  if constexpr (Stride > 1) transpose<Stride / 2>(v);
}

// Lane i gets the largest lane of v[i]. With a stride of 2, each run of 4 lanes is apart from the
// others, and there are 4 vectors. Overwrites `v`.
template <int Stride = kLanes / 2> INLINE Ints largest_of_each(Ints* v) {
#pragma GCC unroll 16
  for (int i = 0; i < Stride; ++i) {
    Ints a = v[i], b = v[i + Stride];
    v[i] = greater(exchange<Stride, false>(a, b), exchange<Stride, true>(a, b));
  }
  if constexpr (Stride > 1) return largest_of_each<Stride / 2>(v);
  return v[0];
}

// The storage types. `narrow` takes values within the type's range, or the canonical NaN.
struct Fp32 {
  using Scalar = float;
  using Vector = Floats;
  static INLINE Floats widen(Vector x) { return x; }
  static INLINE Vector narrow(Floats x) { return x; }
};

struct Bf16 {
  using Scalar = uint16_t;
  using Vector = Halves;
  static INLINE Floats widen(Vector x) { return (Floats)(__builtin_convertvector(x, Words) << 16); }
  static INLINE Vector narrow(Floats x) {
    Words bits = (Words)x;
    return __builtin_convertvector((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, Halves);
  }
};

struct Fp16 {
  using Scalar = uint16_t;
  using Vector = Halves;
  static INLINE Floats widen(Vector x) {
    Ints bits = __builtin_convertvector(x, Ints), size = bits & 0x7FFF;
    Ints wide = (size << 13) + (112 << 23);
    wide = size < 0x400 ? (Ints)(to_floats(size) * 0x1p-24f) : wide;
    wide = size >= 0x7C00 ? wide | kInfinityBits : wide;
    return (Floats)((Words)wide | (Words)(bits & 0x8000) << 16);
  }
  static INLINE Vector narrow(Floats x) {
    Ints size = magnitude_bits(x);
    Ints half = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    // Next to 0.5, fp32's spacing is that of fp16's subnormals.
    half = size < 113 << 23 ? (Ints)((Floats)size + 0.5f) - (126 << 23) : half;
    half = size >= kInfinityBits ? splat(0x7E00) : lesser(half, splat(0x7C00));
    return __builtin_convertvector(half | ((Ints)x >> 16 & 0x8000), Halves);
  }
};

// Loads `count` values, and zeros in the remaining lanes.
template <class T> INLINE Floats load(const typename T::Scalar* from, int64_t count = kLanes) {
  typename T::Vector v{};
  if (count >= kLanes) {
    std::memcpy(&v, from, sizeof v);
  } else if (count > 0) {
    std::memcpy(&v, from, count * sizeof *from);
  }
  return T::widen(v);
}

template <class T> INLINE void store(typename T::Scalar* to, Floats x, int64_t count = kLanes) {
  typename T::Vector v = T::narrow(x);
  if (count >= kLanes) {
    std::memcpy(to, &v, sizeof v);
  } else if (count > 0) {
    std::memcpy(to, &v, count * sizeof *to);
  }
}

// A tensor's memory. The numbers of `dtype` are those of cpu.py.
struct Buffer {
  uintptr_t address;
  int dtype;

  // Calls f(storage type, pointer).
  template <class F> INLINE void visit(F f) const {
    if (dtype == 0) return f(Fp32{}, reinterpret_cast<float*>(address));
    if (dtype == 1) return f(Bf16{}, reinterpret_cast<uint16_t*>(address));
    return f(Fp16{}, reinterpret_cast<uint16_t*>(address));
  }
  float top() const { return dtype == 0 ? kFp32Max : dtype == 1 ? kBf16Max : kFp16Max; }
};
