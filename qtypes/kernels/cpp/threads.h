// Runs work on torch's own OpenMP threads. A second pool would compete with them for the cores,
// since they spin between operators. The runtime is found at run time, so the build needs none.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

// Calls body(begin, end) over [0, count). `cost` is the number of values in one item.
template <class Body> void parallel_for(int64_t count, int64_t cost, int threads, Body body) {
  constexpr int64_t kValuesPerThread = 16384;
  threads = int(std::min<int64_t>({threads, count, count * cost / kValuesPerThread}));
  if (threads <= 1) return body(0, count);

  const int64_t chunk = (count + 4 * threads - 1) / (4 * threads);
  std::atomic<int64_t> next{0};
  std::atomic<bool> out_of_memory{false};
  auto work = [&] {
    try {
      for (int64_t begin; (begin = next.fetch_add(chunk)) < count;) {
        body(begin, std::min(begin + chunk, count));
      }
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };

  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto openmp = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (openmp) {
    openmp([](void* f) { (*static_cast<decltype(work)*>(f))(); }, &work, threads, 0);
  } else {
    std::vector<std::thread> pool;
    pool.reserve(threads);
    try {
      for (int i = 1; i < threads; ++i) pool.emplace_back(work);
    } catch (const std::system_error&) {
      // The threads that did start take the work.
    }
    work();
    for (auto& thread : pool) thread.join();
  }
  if (out_of_memory) throw std::bad_alloc();
}
