// Scalar arithmetic that compiles for the host and for a GPU, with no standard header.
//
// Everything here is branch-free, so loops over it vectorise, and uses only correctly rounded
// operations, so a value's result does not depend on the vector lane that computed it.
#pragma once

#ifdef __CUDACC__
#define PORTABLE __device__ __forceinline__
#else
#include <string.h>
#define PORTABLE inline __attribute__((always_inline))
#endif

namespace draftwire {

using u32 = unsigned int;
using u64 = unsigned long long;

template <class To, class From>
PORTABLE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

constexpr int kInfinityRank = 0x7f800000;

// An integer that orders as the float does. Both zeros rank 0, and NaN ranks above infinity.
PORTABLE int rank_of(float x) {
  const int bits = bits_as<int>(x);
  const int magnitude = bits & 0x7fffffff;
  return (bits < 0) & (magnitude <= kInfinityRank) ? -magnitude : magnitude;
}

PORTABLE float value_of(int rank) {
  return rank < 0 ? -bits_as<float>(-rank) : bits_as<float>(rank);
}

// exp(x) for x <= 0, within 2 ulp. Results below the normal range are 0.
PORTABLE float exp_nonpositive(float x) {
  constexpr float kRounder =
      12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const float shifted = x * 1.44269504f + kRounder;
  const float n = shifted - kRounder;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // x - n ln 2, in two exact parts
  float series = 1.0f / 5040;
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  const float power_of_two = bits_as<float>((bits_as<u32>(shifted) + 127u) << 23);
  return x < -87.0f ? 0.0f : series * power_of_two;
}

// A number below log(x), by less than 1.4 for a normal x. At 0 it is below all that exp can give.
PORTABLE float log_below(float x) { return float((bits_as<int>(x) >> 23) - 128) * 0.693147181f; }

}  // namespace draftwire
