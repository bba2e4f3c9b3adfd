// The Block of portable/distribution.h as one CPU thread, in loops that the compiler vectorises.
#pragma once

#include <algorithm>
#include <climits>

namespace draftwire {

struct SerialBlock {
  template <class F>
  void each(int n, F f) const {
    for (int i = 0; i < n; ++i) f(i);
  }

  template <class Keep, class Put>
  int gather(int n, Keep keep, Put put) const {
    int count = 0;
    for (int i = 0; i < n; ++i) {
      if (keep(i)) put(count++, i);
    }
    return count;
  }

  void sync() const {}

  // Term i joins partial sum i % kWays, so the order of additions depends on n alone.
  template <class F>
  double sum(int n, F f) const {
    constexpr int kWays = 32;
    double partial[kWays] = {};
    for (int start = 0; start < n; start += kWays) {
      const int count = std::min(kWays, n - start);
      for (int way = 0; way < count; ++way) partial[way] += f(start + way);
    }
    for (int half = kWays / 2; half > 0; half /= 2) {
      for (int way = 0; way < half; ++way) partial[way] += partial[way + half];
    }
    return partial[0];
  }

  template <class F>
  int count(int n, F f) const {
    int found = 0;
    for (int i = 0; i < n; ++i) found += f(i);
    return found;
  }

  template <class F>
  int max(int n, F f) const {
    int top = INT_MIN;
    for (int i = 0; i < n; ++i) top = std::max(top, f(i));
    return top;
  }
};

}  // namespace draftwire
