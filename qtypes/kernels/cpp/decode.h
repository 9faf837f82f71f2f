// From a packed tensor's streams to its values, as the reference's `unpack` gives them.
#pragma once

#include <vector>

#include "tiles.h"

// As in codes.py. Filled by cpu.py.
struct Stream {
  const uint8_t* data;  // null if there is none
  int64_t bytes, dtype;
  const float* table;
  int64_t bits, per_block;
};

struct Coded {
  Layout layout;
  Stream codes, factors[3], zero, offsets[2];
};

// Gives the values of consecutive codes, a vector at a time. `Small` tables lie in two registers,
// and their codes never straddle two words.
template <bool Small> class Reader {
 public:
  static bool suits(const Stream& s, int64_t first) {
    return 1 << s.bits <= 2 * kLanes && 8 % s.bits == 0 && (first * s.bits | kLanes * s.bits) % 8 == 0;
  }

  Reader(const Stream& s, int64_t first)
      : at_(s.data + first * s.bits / 8), end_(s.data + s.bytes), table_(s.table), bits_(int(s.bits)),
        skip_(int(first * s.bits % 8)), places_((Ints)lane_numbers() * bits_) {
    if (Small) low_ = load<Fp32>(table_, 1 << bits_), high_ = load<Fp32>(table_ + kLanes, (1 << bits_) - kLanes);
  }

  INLINE Floats next() {
    Words words;
    if (__builtin_expect(end_ - at_ >= int64_t(sizeof words), 1)) {
      std::memcpy(&words, at_, sizeof words);
    } else {
      words = last_words(at_, end_);
    }
    const Ints place = Small ? places_ : places_ + skip_, mask = splat((1 << bits_) - 1);
    Words codes = permute(words, place >> 5) >> (Words)(place & 31);
    if (Small) {
      at_ += kLanes * bits_ / 8;
      const Ints index = (Ints)codes & mask;
      if (kLanes == 16) return permute(low_, index);
      return index < kLanes ? permute(low_, index) : permute(high_, index);
    }
    codes |= permute(words, (place >> 5) + 1) << 1 << (Words)(31 - (place & 31));
    skip_ += kLanes * bits_, at_ += skip_ / 8, skip_ %= 8;
    return gather(table_, (Ints)codes & mask);
  }

 private:
  __attribute__((noinline)) static Words last_words(const uint8_t* at, const uint8_t* end) {
    Words words{};
    if (end > at) std::memcpy(&words, at, end - at);
    return words;
  }

  const uint8_t *at_, *end_;
  const float* table_;
  int bits_, skip_;
  Ints places_;
  Floats low_{}, high_{};
};

template <class F> INLINE void with_reader(const Stream& s, int64_t first, F f) {
  Reader<true>::suits(s, first) ? f(Reader<true>(s, first)) : f(Reader<false>(s, first));
}

// Decodes whole rows, as many at a time as make a few thousand values.
class Decoder {
 public:
  explicit Decoder(const Coded& coded) : c_(coded), l_(coded.layout) {
    for (auto& numbers : numbers_) numbers.resize(rows_at_once(l_) * l_.across() * l_.block_cols + 2 * kLanes);
  }

  static int64_t rows_at_once(const Layout& l) {
    const bool joined = l.block_rows == 1 && l.cols % l.block_cols == 0;
    return joined ? std::max<int64_t>(4096 / l.cols, 1) : 1;
  }

  template <class Out> void decode(int64_t row, int64_t rows, typename Out::Scalar* to, float top) {
    const int64_t count = rows * l_.cols;
    first_block_ = (row / l_.rows * l_.down() + row % l_.rows / l_.block_rows) * l_.across();
    blocks_ = rows * l_.across();
    int64_t span = product(c_.factors, 3, 0);
    const bool shifted = c_.zero.data || c_.offsets[0].data;
    if (shifted) product(c_.zero.data ? &c_.zero : c_.offsets, c_.zero.data ? 1 : 2, 1);
    if (span % kLanes && kLanes % span) {
      for (int n = 0; n <= shifted; ++n) repeat(n, span, blocks_ * l_.block_cols);
      span = 1;
    }
    with_reader(c_.codes, row * l_.cols, [&](auto reader) FLATTENED {
      auto run = [&](auto shift) FLATTENED {
        const float *steps = numbers_[0].data(), *shifts = numbers_[1].data();
        auto next = [&](int64_t i, Floats step, Floats by, int64_t lanes) FLATTENED {
          store<Out>(to + i, saturated(shift(reader.next(), step, by), top), lanes);
        };
        const int64_t whole = count / kLanes * kLanes, size = span;
        const Ints spread = (Ints)lane_numbers() / int32_t(std::min<int64_t>(size, kLanes));
        int64_t i = 0, n = 0;
        if (size < kLanes) {
          for (const int64_t each = kLanes / size; i < whole; i += kLanes, n += each) {
            next(i, permute(load<Fp32>(steps + n), spread), permute(load<Fp32>(shifts + n), spread), kLanes);
          }
        }
        for (; i < whole; ++n) {
          const Floats step = splat(steps[n]), by = splat(shifts[n]);
          for (const int64_t end = std::min(i + size, whole); i < end; i += kLanes) next(i, step, by, kLanes);
        }
        n = i / size;
        if (i < count) next(i, permute(load<Fp32>(steps + n), spread), permute(load<Fp32>(shifts + n), spread), count - i);
      };
      if (c_.zero.data) return run([](Floats x, Floats step, Floats by) { return (x - by) * step; });
      if (shifted) return run([](Floats x, Floats step, Floats by) { return x * step - by; });
      run([](Floats x, Floats step, Floats) { return x * step; });
    });
  }

 private:
  // A NaN stays.
  static INLINE Floats saturated(Floats x, float top) { return greater(splat(-top), lesser(splat(top), x)); }

  // Fills numbers_[into] with the product of the streams. Returns how many values share an entry.
  int64_t product(const Stream* streams, int count, int into) {
    int64_t each = 0;
    for (const Stream* s = streams; s < streams + count && s->data; ++s) {
      const int64_t finer = std::max<int64_t>(s->per_block, 1), entries = blocks_ * finer;
      if (each) repeat(into, finer / each, entries);
      float *own = numbers_[each ? 2 : into].data(), *all = numbers_[into].data();
      read(*s, first_block_ * s->per_block, s->per_block ? entries : 1, own);
      if (!s->per_block) std::fill_n(own, entries, own[0]);
      for (int64_t i = 0; each && i < entries; i += kLanes) {
        store<Fp32>(all + i, load<Fp32>(all + i) * load<Fp32>(own + i));
      }
      each = finer;
    }
    return l_.block_cols / each;
  }

  static void read(const Stream& s, int64_t first, int64_t count, float* to) {
    if (s.table) {
      return with_reader(s, first, [&](auto reader) {
        for (int64_t i = 0; i < count; i += kLanes) store<Fp32>(to + i, reader.next());
      });
    }
    Buffer{uintptr_t(s.data), int(s.dtype)}.visit([&](auto type, auto* from) {
      for (int64_t i = 0; i < count; i += kLanes) {
        store<Fp32>(to + i, load<decltype(type)>(from + first + i, count - i));
      }
    });
  }

  // Each entry of numbers_[n] `times` over, to make `count`.
  void repeat(int n, int64_t times, int64_t count) {
    const float* from = numbers_[n].data();
    float* to = numbers_[2].data();
    if (kLanes % times == 0) {
      const Ints spread = (Ints)lane_numbers() / int32_t(times);
      for (int64_t i = 0, each = kLanes / times; i < count; i += kLanes, from += each) {
        store<Fp32>(to + i, permute(load<Fp32>(from), spread));
      }
    } else {
      for (int64_t i = 0; i < count; i += times) std::fill_n(to + i, times, *from++);
    }
    numbers_[n].swap(numbers_[2]);
  }

  const Coded& c_;
  const Layout l_;
  int64_t first_block_ = 0, blocks_ = 0;
  std::vector<float> numbers_[3];  // steps; zero points or offsets; and room to work
};

inline float dot(const float* a, const float* b, int64_t count) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) sums[v] += load<Fp32>(a + i + v * kLanes) * load<Fp32>(b + i + v * kLanes);
  }
  for (; i < count; i += kLanes) sums[0] += load<Fp32>(a + i, count - i) * load<Fp32>(b + i, count - i);
  Floats total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half; half /= 2) total += permute(total, (Ints)lane_numbers() ^ half);
  return total[0];
}
