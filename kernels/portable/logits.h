// A row of logits in any of the three formats, read as fp32.
#pragma once

#include "math.h"

namespace draftwire {

// kSpareBits counts the low bits that are zero in every widened value.
struct Float32 {
  static constexpr int kSpareBits = 0;
  float value;
  PORTABLE float widen() const { return value; }
};

struct BFloat16 {
  static constexpr int kSpareBits = 16;
  unsigned short bits;
  PORTABLE float widen() const { return bits_as<float>(u32(bits) << 16); }
};

struct Float16 {
  static constexpr int kSpareBits = 13;
  unsigned short bits;
  PORTABLE float widen() const {
    const u32 sign = u32(bits & 0x8000) << 16, magnitude = u32(bits & 0x7fff) << 13;
    const u32 rebiased = bits_as<u32>(bits_as<float>(magnitude) * 0x1p112f);  // subnormals too
    return bits_as<float>(sign | rebiased | (magnitude >= 0x7c00u << 13 ? kInfinityRank : 0));
  }
};

template <class Format>
struct Logits {
  const Format* data;
  int vocab;
  u64 row_stride;

  PORTABLE float operator[](int token) const { return data[token].widen(); }
  PORTABLE Logits from_row(int row) const { return {data + row * row_stride, vocab, row_stride}; }
};

}  // namespace draftwire
