// The Python module. It sees only addresses and sizes, so one build serves every version of torch.
// setup.py compiles this file once for each instruction set, under the name MODULE_NAME.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cmath>
#include <memory>
#include <vector>

#include "decode.h"
#include "direct.h"
#include "fitting.h"
#include "quantize.h"
#include "select.h"
#include "threads.h"

namespace {

// Calls f(tile, place) on every tile of `source`, and writes the tiles to `target` if there is one.
// A span for which shortcut(span) returns true is done already.
template <class Tiles, class F, class Shortcut>
void walk(Buffer source, const Buffer* target, const Layout& layout, int signs, int threads, F f,
          Shortcut shortcut) {
  const Tiles shape(layout);
  const int64_t size = layout.block_size(), stride = layout.tile_stride();
  const int64_t vectors = stride * shape.group();
  parallel_for(shape.items(), vectors * kLanes, threads, [&](int64_t begin, int64_t end) {
    Tiles tiles = shape;
    std::unique_ptr<Floats[]> scratch(new Floats[vectors]);
    for (int64_t item = begin; item < end; ++item) {
      const int count = tiles.seek(item);
      if (const Span span = tiles.span(end - item); span.items && shortcut(span)) {
        item += span.items - 1;
        continue;
      }
      source.visit([&](auto type, auto* from) { tiles.gather(type, from, scratch.get()); });
      for (int t = 0; t < count; ++t) {
        if (signs) rotate(&scratch[t * stride], size, signs);
        f(&scratch[t * stride], tiles.place(t));
      }
      if (target) target->visit([&](auto type, auto* to) { tiles.scatter(type, to, scratch.get()); });
    }
  });
}

template <class... Fs>
void for_each_tile(Buffer source, const Buffer* target, const Layout& layout, int signs, int threads,
                   Fs... fs) {
  if (layout.block_cols == 1) return walk<ColumnTiles>(source, target, layout, signs, threads, fs...);
  walk<RowTiles>(source, target, layout, signs, threads, fs...);
}

// Fills in the rest of `job`. It then points into the returned offsets, which must outlive it.
std::vector<uint32_t> set_up(Job& job, const Layout& layout, float top) {
  std::vector<uint32_t> offsets(layout.block_size());
  for (size_t k = 0; job.format.stochastic && k < offsets.size(); ++k) {
    offsets[k] = uint32_t(k / layout.block_cols * layout.cols + k % layout.block_cols);
  }
  job.size = layout.block_size(), job.offsets = offsets.data(), job.top = top;
  job.gain = job.whole_range ? 1.0f / job.whole_range[0] * job.format.tensor_top : 1.0f;
  if (!std::isfinite(job.gain)) job.gain = 1.0f;
  return offsets;
}

void quantize(Buffer source, Buffer target, const Layout& layout, Job job, int signs, int threads) {
  const auto offsets = set_up(job, layout, target.top());
  const Direct direct = signs ? nullptr : direct_function(source, target, job, layout);
  for_each_tile(source, &target, layout, signs, threads, TileQuantizer(job),
                [&](const Span& span) { return direct && direct(source, target, job, span); });
}

// Returns the tensor's largest finite magnitude.
float largest(Buffer source, const Layout& layout, int signs, int threads) {
  std::atomic<int32_t> result{0};
  auto fold = [](Ints so_far, Floats x) {
    Ints size = magnitude_bits(x);
    return greater(so_far, size < kInfinityBits ? size : Ints{});
  };
  auto publish = [&](Ints lanes) {
    int32_t top = 0;
    for (int i = 0; i < kLanes; ++i) top = std::max(top, lanes[i]);
    for (int32_t seen = result; top > seen && !result.compare_exchange_weak(seen, top);) {}
  };
  if (signs) {
    auto measure = [&](Floats* tile, const Place&) {
      Ints top{};
      for (int64_t k = 0; k < layout.block_size(); ++k) top = fold(top, tile[k]);
      publish(top);
    };
    for_each_tile(source, nullptr, layout, signs, threads, measure, [](const Span&) { return false; });
  } else {
    const int64_t count = layout.batch * layout.rows * layout.cols;
    parallel_for(count, 1, threads, [&](int64_t begin, int64_t end) {
      source.visit([&](auto type, auto* from) {
        using T = decltype(type);
        Ints top{};
        int64_t i = begin;
        for (; i + 4 * kLanes <= end; i += 4 * kLanes) {  // hoping that all are finite
          auto size = [&](int j) FLATTENED { return magnitude_bits(load<T>(from + i + j * kLanes)); };
          for (int j = 0; j < 4 * kLanes; j += 16) __builtin_prefetch(from + i + j + kAhead, 0, 2);
          top = greater(top, greater(greater(size(0), size(1)), greater(size(2), size(3))));
        }
        if (any(top >= kInfinityBits)) top = Ints{}, i = begin;
        for (; i < end; i += kLanes) top = fold(top, load<T>(from + i, end - i));
        publish(top);
      });
    });
  }
  return ((Floats)splat(result.load()))[0];
}

// Calls f(decoder, first row, rows) over all rows. `make` gives each thread its f.
template <class Make> void for_rows(const Coded& coded, int threads, Make make) {
  const Layout& l = coded.layout;
  const int64_t at_once = Decoder::rows_at_once(l);
  parallel_for(l.batch * l.rows, l.cols, threads, [&](int64_t begin, int64_t end) {
    Decoder decoder(coded);
    auto f = make(at_once);
    for (int64_t row = begin; row < end; row += at_once) f(decoder, row, std::min(at_once, end - row));
  });
}

void unpack(const Coded& coded, Buffer target, int threads) {
  for_rows(coded, threads, [&](int64_t) {
    return [&](Decoder& decoder, int64_t row, int64_t rows) {
      target.visit([&](auto type, auto* to) {
        decoder.decode<decltype(type)>(row, rows, to + row * coded.layout.cols, target.top());
      });
    };
  });
}

void multiply(const Coded& coded, const float* x, float* y, int64_t tokens, int threads) {
  const Layout& l = coded.layout;
  if (tokens == 1 && Decoder::has_octets(coded)) {
    const std::vector<Octets> octets = as_octets(x, l.cols);
    return for_rows(coded, threads, [&](int64_t) {
      return [&](Decoder& decoder, int64_t row, int64_t rows) { decoder.multiply(row, rows, octets, y + row); };
    });
  }
  for_rows(coded, threads, [&](int64_t at_once) {
    std::unique_ptr<Floats[]> room(new Floats[at_once * l.cols / kLanes + 1]);
    return [&, room = std::move(room)](Decoder& decoder, int64_t row, int64_t rows) {
      float* weights = reinterpret_cast<float*>(room.get());
      decoder.decode<Fp32>(row, rows, weights, kFp32Max);
      for (int64_t t = 0; t < tokens; ++t) {
        for (int64_t r = 0; r < rows; ++r) y[t * l.rows + row + r] = dot(weights + r * l.cols, x + t * l.cols, l.cols);
      }
    };
  });
}

// Copies a struct that cpu.py has packed. Returns false with an error set if its size differs.
template <class T> bool take(T& target, const char* bytes, Py_ssize_t size) {
  if (size == sizeof target) return std::memcpy(&target, bytes, sizeof target);
  return PyErr_Format(PyExc_RuntimeError, "the CPU kernel is out of date; reinstall qat-toolkit");
}

// Runs `work` without the interpreter lock. Returns false with MemoryError set if it ran out.
template <class F> bool unlocked(F work) {
  bool done = true;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::bad_alloc&) {
    done = false;
  }
  PyEval_RestoreThread(state);
  if (!done) PyErr_NoMemory();
  return done;
}

#define BUFFER(b) &(b).address, &(b).dtype
#define LAYOUT(l) &(l).batch, &(l).rows, &(l).cols, &(l).block_rows, &(l).block_cols
static_assert(sizeof(uintptr_t) == sizeof(unsigned long long), "addresses are parsed as 64 bits");

PyObject* py_quantize(PyObject*, PyObject* args) {
  Buffer source, target;
  Layout layout;
  Job job{};
  const char* format;
  Py_ssize_t format_size;
  uintptr_t whole_range, block_ranges;
  int signs, threads;
  if (!PyArg_ParseTuple(args, "(Ki)(Ki)(LLLLL)y#KK(II)ii", BUFFER(source), BUFFER(target),
                        LAYOUT(layout), &format, &format_size, &whole_range, &block_ranges,
                        &job.keys[0], &job.keys[1], &signs, &threads)) {
    return nullptr;
  }
  if (!take(job.format, format, format_size)) return nullptr;
  job.whole_range = reinterpret_cast<const float*>(whole_range);
  job.block_ranges = reinterpret_cast<const float*>(block_ranges);
  if (!unlocked([&] { quantize(source, target, layout, job, signs, threads); })) return nullptr;
  Py_RETURN_NONE;
}

PyObject* py_largest(PyObject*, PyObject* args) {
  Buffer source;
  Layout layout;
  int signs, threads;
  if (!PyArg_ParseTuple(args, "(Ki)(LLLLL)ii", BUFFER(source), LAYOUT(layout), &signs, &threads)) {
    return nullptr;
  }
  float result = 0;
  if (!unlocked([&] { result = largest(source, layout, signs, threads); })) return nullptr;
  return PyFloat_FromDouble(result);
}

PyObject* py_keep_mask(PyObject*, PyObject* args) {
  Buffer source;
  uintptr_t keep;
  long long rows, width, drop;
  int threads;
  if (!PyArg_ParseTuple(args, "(Ki)KLLLi", BUFFER(source), &keep, &rows, &width, &drop, &threads)) {
    return nullptr;
  }
  auto select = [&](int64_t begin, int64_t end) {
    select_rows(source, reinterpret_cast<uint8_t*>(keep), begin, end, width, drop);
  };
  if (!unlocked([&] { parallel_for(rows, width, threads, select); })) return nullptr;
  Py_RETURN_NONE;
}

PyObject* py_unpack(PyObject*, PyObject* args) {
  Coded coded;
  Buffer target;
  const char* bytes;
  Py_ssize_t size;
  int threads;
  if (!PyArg_ParseTuple(args, "y#(Ki)i", &bytes, &size, BUFFER(target), &threads)) return nullptr;
  if (!take(coded, bytes, size) || !unlocked([&] { unpack(coded, target, threads); })) return nullptr;
  Py_RETURN_NONE;
}

PyObject* py_multiply(PyObject*, PyObject* args) {
  Coded coded;
  const char* bytes;
  Py_ssize_t size;
  float *x, *y;
  long long tokens;
  int threads;
  if (!PyArg_ParseTuple(args, "y#KKLi", &bytes, &size, &x, &y, &tokens, &threads)) return nullptr;
  if (!take(coded, bytes, size) || !unlocked([&] { multiply(coded, x, y, tokens, threads); })) return nullptr;
  Py_RETURN_NONE;
}

PyObject* py_best_factors(PyObject*, PyObject* args) {
  Search s;
  Job job{};
  const char* format;
  Py_ssize_t format_size;
  int threads;
  if (!PyArg_ParseTuple(args, "KKKKKKLLLy#i", &s.blocks, &s.importance, &job.whole_range, &job.block_ranges,
                        &s.factors, &s.best, &s.count, &job.size, &s.trials, &format, &format_size, &threads) ||
      !take(job.format, format, format_size)) {
    return nullptr;
  }
  auto search = [&] {
    const auto offsets = set_up(job, Layout{1, s.count, job.size, 1, job.size}, kFp32Max);
    parallel_for((s.count + kLanes - 1) / kLanes, kLanes * job.size * s.trials, threads,
                 [&](int64_t begin, int64_t end) { best_factors(s, job, begin, end); });
  };
  if (!unlocked(search)) return nullptr;
  Py_RETURN_NONE;
}

PyObject* py_round_panel(PyObject*, PyObject* args) {
  Panel p;
  int threads;
  if (!PyArg_ParseTuple(args, "KKKKKKLLLi", &p.wanted, &p.rounded, &p.pulls, &p.step, &p.zero, &p.levels,
                        &p.columns, &p.rows, &p.level_count, &threads)) {
    return nullptr;
  }
  auto round = [&](int64_t begin, int64_t end) { round_panel(p, begin, end); };
  const int64_t vectors = (p.rows + kLanes - 1) / kLanes;
  if (!unlocked([&] { parallel_for(vectors, kLanes * p.columns * 8, threads, round); })) return nullptr;
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {{"quantize", py_quantize, METH_VARARGS, nullptr},
                         {"largest", py_largest, METH_VARARGS, nullptr},
                         {"keep_mask", py_keep_mask, METH_VARARGS, nullptr},
                         {"unpack", py_unpack, METH_VARARGS, nullptr},
                         {"multiply", py_multiply, METH_VARARGS, nullptr},
                         {"best_factors", py_best_factors, METH_VARARGS, nullptr},
                         {"round_panel", py_round_panel, METH_VARARGS, nullptr},
                         {}};

#define QUOTE_(x) #x
#define QUOTE(x) QUOTE_(x)
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

PyModuleDef module = {PyModuleDef_HEAD_INIT, QUOTE(MODULE_NAME), nullptr, 0, methods,
                      nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC JOIN(PyInit_, MODULE_NAME)() { return PyModule_Create(&module); }
