// Dot products of bytes. A lane of `Bits` holds a quad: one output's weights for four inputs.
//
// The weights are unsigned, and the inputs lie within +-127. Every way of summing them is exact, so
// the instructions that a CPU has change no bit.
#pragma once

#include <algorithm>

#include "simd.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace draftwire {

constexpr uint32_t kEachByte = 0x01010101;

inline Bits broadcast_quad(const int8_t* x) {
  uint32_t quad;
  std::memcpy(&quad, x, sizeof(quad));
  return quad + Bits{};
}

// Replaces each byte, which is below 16, with that entry of the table.
inline Bits look_up(const uint8_t* table, Bits indices) {
#if defined(__AVX2__)
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
#if defined(__AVX512F__)
  return Bits(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, entries), __m512i(indices)));
#else
  return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(indices)));
#endif
#elif defined(__aarch64__)
  return Bits(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
#else
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Bits))));
  Bytes bytes = Bytes(indices);
  for (size_t i = 0; i < sizeof(bytes); ++i) bytes[i] = table[bytes[i]];
  return Bits(bytes);
#endif
}

// A way to sum has these members, for weights of `Width` bits.
//   kQuads   how many quads `add` takes at once
//   kBias    what must be taken from each weight first
//   add      gives `sums` plus the products of kQuads quads with the 4 * kQuads inputs at `x`

// With the instructions that every CPU of this build has.
template <int Width>
struct PlainDots {
#if defined(__AVX2__)
  // Pairs of products are summed in 16 bits, for as long as they cannot overflow. With 8 bits even
  // one pair could, so those weights are made signed, and hand their signs to the inputs.
  static constexpr int kQuads = Width < 8 ? 128 >> Width : 1, kBias = Width < 8 ? 0 : 128;

  static Ints add(Ints sums, const Bits* weights, const int8_t* x) {
    Shorts pairs{};
    for (int q = 0; q < kQuads; ++q) {
      pairs += multiply_pairs(weights[q], broadcast_quad(x + 4 * q));
      asm("" : "+v"(pairs));  // or GCC forms all the products first, and runs out of registers
    }
#if defined(__AVX512F__)
    return sums + Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
#else
    return sums + Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
#endif
  }

 private:
  using Shorts = int16_t __attribute__((vector_size(sizeof(Bits))));

  static Shorts multiply_pairs(Bits weights, Bits inputs) {
#if defined(__AVX512F__)
    const auto w = __m512i(weights), x = __m512i(inputs);
    if (Width < 8) return Shorts(_mm512_maddubs_epi16(w, x));
    const auto with_sign = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
    return Shorts(_mm512_maddubs_epi16(_mm512_abs_epi8(w), with_sign));
#else
    const auto w = __m256i(weights), x = __m256i(inputs);
    if (Width < 8) return Shorts(_mm256_maddubs_epi16(w, x));
    return Shorts(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
#endif
  }
#elif defined(__aarch64__)
  static constexpr int kQuads = 1, kBias = Width < 8 ? 0 : 128;

  static Ints add(Ints sums, const Bits* weights, const int8_t* x) {
    const auto w = int8x16_t(*weights), inputs = int8x16_t(broadcast_quad(x));
    const int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(inputs));
    return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(w, inputs)));
  }
#else
  static constexpr int kQuads = 1, kBias = 0;

  static Ints add(Ints sums, const Bits* weights, const int8_t* x) {
    using Shorts = int16_t __attribute__((vector_size(sizeof(Bits))));
    const auto inputs = Shorts(broadcast_quad(x));
    const Shorts even =
        Shorts(*weights & 0x00ff00ff) * (Shorts(Bits(inputs) << 8 & 0xff00ff00) >> 8);
    const Shorts odd = Shorts(*weights >> 8 & 0x00ff00ff) * (inputs >> 8);
    const auto both_halves = [](Shorts v) { return (Ints(Bits(v) << 16) >> 16) + (Ints(v) >> 16); };
    return sums + both_halves(even) + both_halves(odd);
  }
#endif
};

// With VNNI, or Arm's dot products. They are written in assembly so that they need no build of
// their own: only some of the CPUs that run a build have them.
#if defined(__AVX2__)
inline bool has_dot_instructions() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, kLanes == 16 ? 0 : 1, &a, &b, &c, &d);
  return kLanes == 16 ? c >> 11 & 1 : a >> 4 & 1;  // AVX512-VNNI, or AVX-VNNI
}

template <int Width>
struct FusedDots {
  static constexpr int kQuads = 1, kBias = 0;

  static Ints add(Ints sums, const Bits* weights, const int8_t* x) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(*weights), "v"(broadcast_quad(x)));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(*weights), "x"(broadcast_quad(x)));
#endif
    return sums;
  }
};
#elif defined(__aarch64__)
inline bool has_dot_instructions() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return true;  // all of Apple's have them
#endif
}

template <int Width>
struct FusedDots {
  static constexpr int kQuads = 4, kBias = Width < 8 ? 0 : 128;

  static Ints add(Ints sums, const Bits* weights, const int8_t* x) {
#if !defined(__ARM_FEATURE_DOTPROD)
    asm(".arch armv8.2-a+dotprod");  // for the assembler alone
#endif
    asm volatile(
        "sdot %0.4s, %1.16b, %5.4b[0]\n"
        "sdot %0.4s, %2.16b, %5.4b[1]\n"
        "sdot %0.4s, %3.16b, %5.4b[2]\n"
        "sdot %0.4s, %4.16b, %5.4b[3]"
        : "+&w"(sums)
        : "w"(weights[0]), "w"(weights[1]), "w"(weights[2]), "w"(weights[3]), "w"(vld1q_s8(x)));
    return sums;
  }
};
#else
inline bool has_dot_instructions() { return false; }

template <int Width>
using FusedDots = PlainDots<Width>;
#endif

}  // namespace draftwire
