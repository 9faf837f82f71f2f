// Decodes a packed tensor's streams to the values that the reference's `unpack` gives.
#pragma once

#include <vector>

#include "tiles.h"

// One array of numbers in a packed tensor, like `Stream` in codes.py. cpu.py fills it.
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

__attribute__((noinline)) inline Words last_words(const uint8_t* at, const uint8_t* end) {
  Words words{};
  if (end > at) std::memcpy(&words, at, end - at);
  return words;
}

// Loads a vector of words, with zeros for the bytes that lie past `end`.
INLINE Words words_at(const uint8_t* at, const uint8_t* end) {
  Words words;
  if (__builtin_expect(end - at < int64_t(sizeof words), 0)) return last_words(at, end);
  std::memcpy(&words, at, sizeof words);
  return words;
}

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
    const Words words = words_at(at_, end_);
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
  const uint8_t *at_, *end_;
  const float* table_;
  int bits_, skip_;
  Ints places_;
  Floats low_{}, high_{};
};

template <class F> INLINE void with_reader(const Stream& s, int64_t first, F f) {
  Reader<true>::suits(s, first) ? f(Reader<true>(s, first)) : f(Reader<false>(s, first));
}

INLINE float sum_of_lanes(Floats x) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half; half /= 2) x += permute(x, (Ints)lane_numbers() ^ half);
  return x[0];
}

// The inputs that a vector of words meets, when each word holds eight 4-bit codes.
struct Octets {
  Floats by_code[8], sum;
};

inline std::vector<Octets> as_octets(const float* x, int64_t cols) {
  std::vector<Octets> found((cols / 8 + kLanes - 1) / kLanes);
  for (int64_t i = 0; i < cols; ++i) {
    Octets& octets = found[i / 8 / kLanes];
    octets.by_code[i % 8][i / 8 % kLanes] = x[i];
    octets.sum[i / 8 % kLanes] += x[i];
  }
  return found;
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
    int64_t span = read_scales(row, rows);
    const bool shifted = is_shifted();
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

  // Whether every word holds eight codes of one row, under one scale.
  static bool has_octets(const Coded& c) {
    bool shared = c.layout.block_cols % 8 == 0;
    for (const Stream& s : c.factors) shared &= !s.data || c.layout.block_cols % (8 * std::max<int64_t>(s.per_block, 1)) == 0;
    return shared && c.codes.bits == 4 && c.layout.cols % 8 == 0 && kLanes >= 8;
  }

  // Multiplies rows of such words by one token. Each word's scale is applied once, to its sum.
  void multiply(int64_t row, int64_t rows, const std::vector<Octets>& x, float* y) {
    const int64_t words = l_.cols / 8, span = read_scales(row, rows);
    const bool shifted = is_shifted(), has_zero = c_.zero.data;
    for (int n = 0; span > 8 && n <= shifted; ++n) repeat(n, span / 8, blocks_ * l_.block_cols / 8);
    const Floats low = load<Fp32>(c_.codes.table), high = load<Fp32>(c_.codes.table + 16 - kLanes);
    const uint8_t* end = c_.codes.data + c_.codes.bytes;
    for (int64_t r = 0; r < rows; ++r) {
      const uint8_t* at = c_.codes.data + (row + r) * words * 4;
      const float *steps = numbers_[0].data() + r * words, *shifts = numbers_[1].data() + r * words;
      Floats total{};
      for (int64_t w = 0; w < words; w += kLanes, at += sizeof(Words)) {
        const Octets& inputs = x[w / kLanes];
        const Words codes = words_at(at, end);
        __builtin_prefetch(at + 2048);
        Floats sums[2] = {};
#pragma GCC unroll 8
        for (int k = 0; k < 8; ++k) {
          const Ints code = (Ints)(codes >> 4 * k);  // `permute` ignores the higher bits
          const Floats level = kLanes == 16 ? permute(low, code) : (code & 8) == 0 ? permute(low, code) : permute(high, code);
          sums[k % 2] += level * inputs.by_code[k];
        }
        Floats sum = sums[0] + sums[1];
        const Floats step = load<Fp32>(steps + w), shift = load<Fp32>(shifts + w) * inputs.sum;
        sum = !shifted ? sum * step : has_zero ? (sum - shift) * step : sum * step - shift;
        total += (Ints)lane_numbers() < int32_t(words - w) ? sum : Floats{};
      }
      y[r] = sum_of_lanes(total);
    }
  }

 private:
  bool is_shifted() const { return c_.zero.data || c_.offsets[0].data; }

  // Fills numbers_ for these rows. Returns how many values share an entry.
  int64_t read_scales(int64_t row, int64_t rows) {
    first_block_ = (row / l_.rows * l_.down() + row % l_.rows / l_.block_rows) * l_.across();
    blocks_ = rows * l_.across();
    const int64_t span = product(c_.factors, 3, 0);
    if (is_shifted()) product(c_.zero.data ? &c_.zero : c_.offsets, c_.zero.data ? 1 : 2, 1);
    return span;
  }

  // Clamps to [-top, top], and leaves a NaN as it is.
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
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}
