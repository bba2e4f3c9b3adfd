// What all matrices share. Their weights lie in panels, each of a few outputs and all the inputs.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace draftwire {

// The memory is zeroed.
inline std::shared_ptr<void> allocate(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

// Cuts the panels into runs that shrink towards the end: long runs stream well, and short ones
// let the threads finish together. A run's length is a multiple of `least`.
inline std::vector<int> run_starts(int panels, int least) {
  std::vector<int> starts{0};
  while (starts.back() < panels) {
    const int share = (panels - starts.back()) / (2 * thread_count());
    starts.push_back(std::min(panels, starts.back() + std::max(least, share / least * least)));
  }
  return starts;
}

// Where a product's sums go.
struct Destination {
  float* out;
  const float* bias;
  int outputs, stride;

  // `sums` is [rows][vectors], from the output `first` on.
  void write(int row, int rows, int first, int vectors, const Vec* sums) const {
    for (int r = row; r < row + rows; ++r) {
      for (int v = 0; v < vectors; ++v) write(r, first + v * kLanes, *sums++);
    }
  }

  void write(int row, int output, Vec sums) const {
    const auto finish = [&](int count) {
      if (bias) sums += load(bias + output, count);
      store(out + size_t(row) * stride + output, sums, count);
    };
    if (output + kLanes <= outputs)
      finish(kLanes);
    else if (output < outputs)
      finish(outputs - output);
  }
};

}  // namespace draftwire
