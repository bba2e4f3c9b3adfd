// The Block of portable/distribution.h as a CUDA block of kLanes warps.
//
// There are no atomics, and every sum has a fixed order, so a launch repeats bit for bit.
#pragma once

#include "../portable/math.h"
#include "hardware.h"

namespace draftwire {

constexpr int kThreads = kLanes * kLanes;  // THREADS in draftwire/backends/cuda/driver.py

class CudaBlock {
 public:
  // One value from each warp. Reductions alternate between two rows, so each needs one barrier.
  struct Shared {
    double reals[2][kLanes];
    int integers[2][kLanes];
  };

  PORTABLE explicit CudaBlock(Shared& shared) : shared_(shared) {}

  PORTABLE void sync() { barrier(); }

  template <class F>
  PORTABLE void each(int n, F f) {
    for (int i = thread_index(); i < n; i += kThreads) f(i);
    barrier();
  }

  template <class F>
  PORTABLE double sum(int n, F f) {
    double total = 0;
    ROLLED for (int first = thread_index(); first < n; first += kRun * kThreads) {
      total += fold_run(first, n, 0.0f, f, Plus());  // most GPUs are slow at doubles
    }
    return across_lanes(exchange(across_lanes(total, Plus()), shared_.reals), Plus());
  }

  template <class F>
  PORTABLE int count(int n, F f) {
    return across_lanes(exchange(fold_warp(n, 0, f, Plus()), shared_.integers), Plus());
  }

  template <class F>
  PORTABLE int max(int n, F f) {
    const int mine = fold_warp(n, -0x7fffffff - 1, f, Larger());
    return across_lanes(exchange(mine, shared_.integers), Larger());
  }

  // Each warp takes one range of slots, and its lanes write side by side.
  template <class Keep, class Put>
  PORTABLE int gather(int n, Keep keep, Put put) {
    const int mine = fold_warp(n, 0, keep, Plus()), theirs = exchange(mine, shared_.integers);
    int slot = across_lanes(lane() < warp() ? theirs : 0, Plus());
    const int end = slot + mine;
    ROLLED for (int first = thread_index(); slot < end; first += kRun * kThreads) {
      bool kept[kRun];
      UNROLL for (int k = 0; k < kRun; ++k) {
        kept[k] = first + k * kThreads < n && keep(first + k * kThreads);
      }
      UNROLL for (int k = 0; k < kRun; ++k) {
        const u32 votes = votes_of(kept[k]);
        if (kept[k]) put(slot + popcount(votes & ((1u << lane()) - 1)), first + k * kThreads);
        slot += popcount(votes);
      }
    }
    barrier();
    return across_lanes(theirs, Plus());
  }

 private:
  static constexpr int kRun = 8;  // the loads that a thread keeps in flight

  struct Plus {
    template <class T>
    PORTABLE T operator()(T a, T b) const {
      return a + b;
    }
  };
  struct Larger {
    PORTABLE int operator()(int a, int b) const { return a > b ? a : b; }
  };

  static PORTABLE int lane() { return thread_index() % kLanes; }
  static PORTABLE int warp() { return thread_index() / kLanes; }

  // A whole run has no bounds check, so that its loads do not wait for one another.
  template <class T, class F, class Op>
  static PORTABLE T fold_run(int first, int n, T value, F f, Op op) {
    if (first + (kRun - 1) * kThreads < n) {
      UNROLL for (int k = 0; k < kRun; ++k) value = op(value, T(f(first + k * kThreads)));
    } else {
      ROLLED for (int i = first; i < n; i += kThreads) value = op(value, T(f(i)));
    }
    return value;
  }

  template <class F, class Op>
  static PORTABLE int fold_warp(int n, int value, F f, Op op) {
    ROLLED for (int first = thread_index(); first < n; first += kRun * kThreads) {
      value = fold_run(first, n, value, f, op);
    }
    return across_lanes(value, op);
  }

  template <class T, class Op>
  static PORTABLE T across_lanes(T value, Op op) {
    UNROLL for (int mask = kLanes / 2; mask > 0; mask /= 2) {
      value = op(value, shuffle_xor(value, mask));
    }
    return value;
  }

  // Takes this warp's value, and gives lane i the value of warp i.
  template <class T>
  PORTABLE T exchange(T value, T (&rows)[2][kLanes]) {
    T* row = rows[turn_ ^= 1];
    if (lane() == 0) row[warp()] = value;
    barrier();
    return row[lane()];
  }

  Shared& shared_;
  int turn_ = 0;
};

}  // namespace draftwire
