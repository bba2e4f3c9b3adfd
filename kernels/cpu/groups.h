// A group is 32 inputs. This is how a group's codes are packed, and how a row's inputs are rounded.
#pragma once

#include <algorithm>
#include <bit>

#include "dots.h"

namespace draftwire {

constexpr int kGroup = 32, kGroupQuads = kGroup / 4;

// The codes of a group, for a vector of outputs. Below 8 bits, four words hold the low nibbles of
// two quads each, and any other words hold the bits above those.
template <int Width>
struct PackedCodes {
  Bits words[Width];

  void set(int quad, Bits codes) {
    if constexpr (Width == 8) {
      words[quad] = codes;
    } else {
      words[quad / 2] |= (codes & 15 * kEachByte) << quad % 2 * 4;
      if constexpr (kHigh > 0)
        words[4 + quad * kHigh / 8] |= (codes >> 4 & kHighMask) << quad * kHigh % 8;
    }
  }

  Bits get(int quad) const {
    if constexpr (Width == 8) return words[quad];
    Bits codes = words[quad / 2] >> quad % 2 * 4 & 15 * kEachByte;
    if constexpr (kHigh > 0) {
      const Bits high = words[4 + quad * kHigh / 8];
      const int at = quad * kHigh % 8;
      codes |= (at < 4 ? high << (4 - at) : high >> (at - 4)) & kHighMask << 4;
    }
    return codes;
  }

 private:
  static constexpr int kHigh = Width - 4;
  static constexpr uint32_t kHighMask = ((1 << kHigh) - 1) * kEachByte;
};

// The FP8 (e4m3) numbers that one byte of each quad holds.
inline Vec widen_fp8(Bits quads, int byte) {
  return Vec(Bits(Ints(quads << (24 - 8 * byte)) >> 4) & 0x87f00000) * 0x1p120f;
}

// A row's group as it is, for FP8 weights.
struct FloatInputs {
  float values[kGroup];

  void set(const float* x, int, int) { std::copy_n(x, kGroup, values); }
};

// A row's group in 8 bits. Nothing outside the group sways it.
struct RoundedInputs {
  int8_t codes[kGroup];
  float scale, sum;   // of the codes
  int32_t starts[2];  // for each of its `parts`, what takes the weights' `zero` out of its sum

  void set(const float* x, int zero, int parts) {
    uint32_t largest = 0;  // as bits, which put a NaN above all else
    for (int k = 0; k < kGroup; ++k)
      largest = std::max(largest, std::bit_cast<uint32_t>(x[k]) & 0x7fffffff);
    const float most = std::bit_cast<float>(largest), inverse = most > 1e-30f ? 127 / most : 0;
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    for (int k = 0; k < kGroup; ++k) codes[k] = std::bit_cast<uint32_t>(x[k] * inverse + kRounder);
    int halves[2] = {};
    for (int half = 0; half < 2; ++half) {
      for (int k = 0; k < kGroup / 2; ++k) halves[half] += codes[half * kGroup / 2 + k];
    }
    scale = most / 127;
    sum = halves[0] + halves[1];
    starts[0] = -zero * (parts == 2 ? halves[0] : halves[0] + halves[1]);
    starts[1] = -zero * halves[1];
  }
};

}  // namespace draftwire
