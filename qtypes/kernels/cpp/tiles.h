// Moves blocks between a tensor and a tile, in which each lane holds one block and vector k holds
// every block's k-th value. The arithmetic is then the same for any axis and any block shape, and
// never crosses lanes.
#pragma once

#include <algorithm>

#include "simd.h"

// How a tensor divides into blocks, like `Layout` in blocks.py.
struct Layout {
  int64_t batch, rows, cols, block_rows, block_cols;

  int64_t down() const { return (rows + block_rows - 1) / block_rows; }
  int64_t across() const { return (cols + block_cols - 1) / block_cols; }
  int64_t block_size() const { return block_rows * block_cols; }
  // Tiles a power of two apart would all fall into one set of the cache.
  int64_t tile_stride() const { return block_size() | 1; }
};

// Where a tile's blocks lie in the tensor.
struct Place {
  int64_t first_block;  // in the order of the scales
  int lanes;            // how many lanes hold a block
  int64_t start[kLanes];

  Words starts() const {
    Words low;
    for (int i = 0; i < kLanes; ++i) low[i] = uint32_t(start[i]);
    return low;
  }
};

// Tiles of whole, one-dimensional blocks that adjoin in memory.
struct Span {
  int items;  // 0 if the current item is not such a tile
  int tiles;
  int64_t first_block, start, cols;
  int64_t next;  // where the work goes on, to prefetch
};

constexpr int kMaxGroup = 1024 / kLanes;  // tiles that move together
// How far ahead to prefetch, in values and in rows, so that memory works while a tile is rounded.
constexpr int64_t kAhead = 2048, kRowsAhead = 2;

// Blocks that run down the columns: neighbouring columns fill a vector as they are. Several
// tiles move together, so that each row is read in a long run.
class ColumnTiles {
 public:
  explicit ColumnTiles(const Layout& layout)
      : l_(layout),
        group_(int(std::clamp<int64_t>(kPanelVectors / l_.block_rows, 1, kMaxGroup))),
        panels_((l_.cols + group_ * kLanes - 1) / (group_ * kLanes)) {}

  int group() const { return group_; }
  int64_t items() const { return l_.batch * l_.down() * panels_; }

  // Moves to an item, and returns its number of tiles.
  int seek(int64_t item) {
    int64_t band = item / panels_, col = item % panels_ * group_ * kLanes;
    int64_t row = band % l_.down() * l_.block_rows;
    first_block_ = band * l_.cols + col;
    start_ = (band / l_.down() * l_.rows + row) * l_.cols + col;
    height_ = std::min(l_.block_rows, l_.rows - row);
    width_ = std::min<int64_t>(group_ * kLanes, l_.cols - col);
    return tiles_ = int((width_ + kLanes - 1) / kLanes);
  }

  Span span(int64_t) const {
    const bool whole = height_ == l_.block_rows && width_ % kLanes == 0;
    const bool last = (first_block_ + width_) % l_.cols == 0;
    const int64_t next = start_ + width_ + (last ? (l_.block_rows - 1) * l_.cols : 0);
    return {whole, tiles_, first_block_, start_, l_.cols, next};
  }

  Place place(int tile) const {
    Place p{first_block_ + tile * kLanes, int(std::min<int64_t>(kLanes, width_ - tile * kLanes)), {}};
    for (int i = 0; i < kLanes; ++i) p.start[i] = start_ + tile * kLanes + i;
    return p;
  }

  template <class T> void gather(T, const typename T::Scalar* from, Floats* tiles) const {
    const ColumnTiles c = *this;  // a local copy cannot alias the stores
    for (int64_t r = 0; r < c.l_.block_rows; ++r) {
      for (int t = 0; t < c.tiles_; ++t) {
        int64_t count = r < c.height_ ? c.width_ - t * kLanes : 0;
        const auto* at = from + c.start_ + r * c.l_.cols + t * kLanes;
        __builtin_prefetch(at + kRowsAhead * c.l_.cols, 0, 2);
        tiles[t * c.l_.tile_stride() + r] = load<T>(at, count);
      }
    }
  }

  template <class T> void scatter(T, typename T::Scalar* to, const Floats* tiles) const {
    const ColumnTiles c = *this;
    for (int64_t r = 0; r < c.height_; ++r) {
      for (int t = 0; t < c.tiles_; ++t) {
        auto* at = to + c.start_ + r * c.l_.cols + t * kLanes;
        __builtin_prefetch(at + kRowsAhead * c.l_.cols, 1, 2);
        store<T>(at, tiles[t * c.l_.tile_stride() + r], c.width_ - t * kLanes);
      }
    }
  }

 private:
  static constexpr int64_t kPanelVectors = 32768 / kLanes;
  Layout l_;
  int group_, tiles_ = 0;
  int64_t panels_, first_block_ = 0, start_ = 0, height_ = 0, width_ = 0;
};

// Blocks that run along the rows, or are two-dimensional: transposed in registers.
class RowTiles {
 public:
  explicit RowTiles(const Layout& layout) : l_(layout), down_(l_.down()), across_(l_.across()) {
    if (l_.block_rows == 1 && l_.cols % l_.block_cols == 0) {  // the rows join into one
      across_ *= l_.batch * l_.rows;
      l_ = {1, 1, l_.batch * l_.rows * l_.cols, 1, l_.block_cols};
      down_ = 1;
    }
  }

  int group() const { return 1; }
  int64_t items() const { return (l_.batch * down_ * across_ + kLanes - 1) / kLanes; }
  const Place& place(int) const { return place_; }

  // Returns the span that starts at the current item and covers at most `items`.
  Span span(int64_t items) const {
    const int64_t values = kLanes * l_.block_cols;
    if (!whole_ || l_.block_rows > 1) return {};
    const int64_t tiles = std::min({items, room_ / values, std::max<int64_t>(kSpanValues / values, 1)});
    const int64_t start = place_.start[0];
    return {int(tiles), int(tiles), place_.first_block, start, l_.cols, start + std::max(tiles * values, kAhead)};
  }

  int seek(int64_t item) {
    if (whole_ && item * kLanes == place_.first_block + kLanes && room_ >= 2 * kLanes * l_.block_cols) {
      place_.first_block += kLanes, room_ -= kLanes * l_.block_cols;  // the next along the row
      for (int i = 0; i < kLanes; ++i) place_.start[i] += kLanes * l_.block_cols;
      return 1;
    }
    int64_t first = item * kLanes, band = first / across_, col = first % across_ * l_.block_cols;
    int64_t matrix = band / down_, row = band % down_ * l_.block_rows;
    place_.first_block = first;
    place_.lanes = int(std::min<int64_t>(kLanes, l_.batch * down_ * across_ - first));
    whole_ = l_.block_cols % kLanes == 0 && row + l_.block_rows <= l_.rows &&
             col + kLanes * l_.block_cols <= l_.cols;
    if (whole_) {
      room_ = l_.cols - col;
      int64_t start = (matrix * l_.rows + row) * l_.cols + col;
      for (int i = 0; i < kLanes; ++i) place_.start[i] = start + i * l_.block_cols;
      return 1;
    }
    for (int i = 0; i < kLanes; ++i) {
      place_.start[i] = (matrix * l_.rows + row) * l_.cols + col;
      height_[i] = i < place_.lanes ? l_.rows - row : 0;
      width_[i] = std::min(l_.block_cols, l_.cols - col);
      if ((col += l_.block_cols) < l_.cols) continue;
      col = 0;
      if ((row += l_.block_rows) >= l_.rows) row = 0, ++matrix;
    }
    return 1;
  }

  template <class T> void gather(T, const typename T::Scalar* from, Floats* tile) const {
    const Layout l = l_;
    for (int64_t r = 0; r < l.block_rows; ++r) {
      for (int64_t c = 0; c < l.block_cols; c += kLanes) {
        Floats* out = tile + r * l.block_cols + c;
        if (whole_) {
          Floats v[kLanes];
          const auto* at = from + place_.start[0] + r * l.cols + c;
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            __builtin_prefetch(at + i * l.block_cols + kAhead, 0, 2);
            v[i] = load<T>(at + i * l.block_cols);
          }
          transpose(v);
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) out[i] = v[i];
        } else {
          Floats v[kLanes];
          for (int i = 0; i < kLanes; ++i) {
            v[i] = load<T>(from + place_.start[i] + r * l.cols + c, valid(i, r, c));
          }
          transpose(v);
          std::copy_n(v, std::min<int64_t>(kLanes, l.block_cols - c), out);
        }
      }
    }
  }

  template <class T> void scatter(T, typename T::Scalar* to, const Floats* tile) const {
    const Layout l = l_;
    for (int64_t r = 0; r < l.block_rows; ++r) {
      for (int64_t c = 0; c < l.block_cols; c += kLanes) {
        const Floats* in = tile + r * l.block_cols + c;
        if (whole_) {
          Floats v[kLanes];
          auto* at = to + place_.start[0] + r * l.cols + c;
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) v[i] = in[i];
          transpose(v);
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            __builtin_prefetch(at + i * l.block_cols + kAhead, 1, 2);
            store<T>(at + i * l.block_cols, v[i]);
          }
        } else {
          Floats v[kLanes] = {};
          std::copy_n(in, std::min<int64_t>(kLanes, l.block_cols - c), v);
          transpose(v);
          for (int i = 0; i < kLanes; ++i) {
            store<T>(to + place_.start[i] + r * l.cols + c, v[i], valid(i, r, c));
          }
        }
      }
    }
  }

 private:
  static constexpr int64_t kSpanValues = kMaxGroup * kLanes;

  int64_t valid(int lane, int64_t r, int64_t c) const {
    return r < height_[lane] ? width_[lane] - c : 0;
  }

  Layout l_;
  int64_t down_, across_, room_ = 0, height_[kLanes] = {}, width_[kLanes] = {};
  Place place_{};
  bool whole_ = false;  // every lane holds a full block, side by side
};
