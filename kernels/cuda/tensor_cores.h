// All of products.cu that only a GPU can run. A host build defines these names first.
#pragma once

#ifdef __CUDACC__

#include "../portable/logits.h"

namespace draftwire {

// (bits & mask) | others. Left to itself, the compiler takes two instructions for two constants.
PORTABLE u32 masked_or(u32 bits, u32 mask, u32 others) {
  u32 out;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(out) : "r"(bits), "r"(mask), "r"(others));
  return out;
}

// Loads 16 bytes and keeps them out of the L1 cache, which the inputs need.
PORTABLE void read_once(const u32* from, u32* to) {
  asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
      : "l"(from));
}

// `pair_of` rounds two numbers into one word. `multiply_tile` adds the product of a warp's 16 x 16
// and 16 x 8 matrices to its sums. PTX's manual says which lane holds what, under mma.m16n8k16.
#define FOR_FORMAT(Format, type)                                                                 \
  PORTABLE u32 pair_of(Format, float low, float high) {                                          \
    u32 pair;                                                                                    \
    asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));                 \
    return pair;                                                                                 \
  }                                                                                              \
  PORTABLE void multiply_tile(Format, const u32* left, const u32* right, float* sums) {          \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                   \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                             \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1])); \
  }
FOR_FORMAT(BFloat16, "bf16")
FOR_FORMAT(Float16, "f16")

PORTABLE float widen(Float16 number) {
  float out;
  asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(number.bits));
  return out;
}

}  // namespace draftwire

#endif
