// Quantised weights, as Packed in draftwire/backends/cuda/quantised.py lays them out.
//
// BITS, ZERO, IS_FLOAT and HAS_TABLE give their coding. SCALE, RESCALE, OFFSET and REOFFSET are
// each a Factor, or Absent.
#pragma once

#include "../portable/logits.h"
#include "hardware.h"
#include "tensor_cores.h"

namespace draftwire {

constexpr int kGroup = 32;  // the inputs that a thread widens at once

struct Int8 {
  signed char value;
  PORTABLE float widen() const { return value; }
};

struct Exponent {
  unsigned char bits;
  PORTABLE float widen() const { return bits_as<float>(bits ? u32(bits) << 23 : 1u << 22); }
};

template <class Number>
PORTABLE float widen(Number number) {
  return number.widen();
}

// One number for each output and each `Width` inputs, or with a width of 0, for each output.
template <class Number, int Width>
struct Factor {
  Number number;

  PORTABLE void read(const void* all, u32 output, u32 input, u32 inputs) {
    u64 at = output;
    if constexpr (Width > 0) at = at * ((inputs - 1) / Width + 1) + input / Width;
    number = static_cast<const Number*>(all)[at];
  }
  PORTABLE float value_or(float) const { return widen(number); }
};

struct Absent {
  PORTABLE void read(const void*, u32, u32, u32) {}
  PORTABLE float value_or(float neutral) const { return neutral; }
};

struct Arrays {
  const u32 *low, *high;
  const void *scale, *rescale, *offset, *reoffset;
};

template <int Count>
struct alignas(Count < 4 ? 4 * Count : 16) Words {
  u32 at[Count];
};

// One output's weights for a group of inputs. `read` only starts loads, so it can run ahead.
class Group {
 public:
  PORTABLE void read(const Arrays& arrays, u32 output, u32 group, u32 inputs) {
    const u64 at = u64(output) * ((inputs + 63) / 64 * 2) + group;
    if constexpr (BITS == 8)  // both halves lie in one sector, so the second needs the cache
      low_ = reinterpret_cast<const Words<kLowBits>*>(arrays.low)[at];
    else
      read_once(arrays.low + at * kLowBits, low_.at);
    if constexpr (kHighBits > 0) high_ = reinterpret_cast<const HighWords*>(arrays.high)[at];
    UNROLL for (int part = 0; part < kParts; ++part) {
      const u32 first = group * kGroup + part * kGroup / kParts;
      const u32 input = first < inputs ? first : inputs - 1;
      parts_[part].scale.read(arrays.scale, output, input, inputs);
      parts_[part].rescale.read(arrays.rescale, output, input, inputs);
      parts_[part].offset.read(arrays.offset, output, input, inputs);
      parts_[part].reoffset.read(arrays.reoffset, output, input, inputs);
    }
  }

  // `index` must be known when compiling. A GPU converts integers slowly, so a code is put into the
  // mantissa of a power of two, which the offset then takes away.
  PORTABLE float weight(int index, const float* table) const {
    const Part& part = parts_[index * kParts / kGroup];
    const float scale = part.scale.value_or(1) * part.rescale.value_or(1);
    const float offset = part.offset.value_or(0) * part.reoffset.value_or(1);
    if constexpr (HAS_TABLE) return table[field<4>(low_, index, 0) & 15] * scale + offset;
    if constexpr (IS_FLOAT) {
      const u32 bits = int(field<8>(low_, index, 24)) >> 4 & 0x87f00000;
      return bits_as<float>(bits) * 0x1p120f * scale + offset;
    }
    // With 4 bits, a byte's first code stays below its second, so that one shift serves both.
    const int width = BITS == 4 && index % 2 == 0 ? 8 : BITS, at = 23 - width;
    u32 bits = (127 + width) << 23;
    if constexpr (kHighBits > 0)
      bits = masked_or(field<kHighBits>(high_, index, at + 4), ((1 << kHighBits) - 1) << (at + 4),
                       bits);
    bits = masked_or(field<kLowBits>(low_, index, at), ((1 << kLowBits) - 1) << at, bits);
    return bits_as<float>(bits) * scale + (offset - float((1 << width) + ZERO) * scale);
  }

 private:
  static constexpr int kLowBits = BITS == 8 ? 8 : 4, kHighBits = BITS - kLowBits;
  static constexpr int kParts = BITS == 6 ? 2 : 1;  // that have factors of their own
  using HighWords = Words<kHighBits ? kHighBits : 1>;

  struct Part {
    SCALE scale;
    RESCALE rescale;
    OFFSET offset;
    REOFFSET reoffset;
  };

  // The word that holds a field, shifted so that the field starts at bit `to`.
  template <int Width, class From>
  static PORTABLE u32 field(const From& words, int index, int to) {
    const u32 word = words.at[index * Width / 32];
    const int from = index * Width % 32;
    return from < to ? word << (to - from) : word >> (from - to);
  }

  Words<kLowBits> low_;
  HighWords high_;
  Part parts_[kParts];
};

}  // namespace draftwire
