// Counter-based randomness: Philox4x32-10 (Salmon et al., 2011) and the variates made from it.
#pragma once

#include "math.h"

namespace draftwire {

struct Words {
  u32 at[4];
};

PORTABLE Words philox(u64 key, Words counter) {
  u32 key0 = u32(key), key1 = u32(key >> 32);
  u32 a = counter.at[0], b = counter.at[1], c = counter.at[2], d = counter.at[3];
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64(0xD2511F53u) * a, second = u64(0xCD9E8D57u) * c;
    a = u32(second >> 32) ^ b ^ key0;
    b = u32(second);
    c = u32(first >> 32) ^ d ^ key1;
    d = u32(first);
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

// Strictly inside (0, 1).
PORTABLE double uniform(u32 word) { return (word + 0.5) * 0x1p-32; }

// -log(uniform(word)): positive and finite for every word.
//
// In fp32 the uniform itself rounds to 1 for the top 128 words. Near 1 the series therefore
// takes its distance from 1, which comes from the complemented word at full precision.
PORTABLE float exponential(u32 word) {
  const float u = (float(word) + 0.5f) * 0x1p-32f;
  const float distance = (float(~word) + 0.5f) * 0x1p-32f;
  // u = m * 2^exponent, with m between sqrt(1/2) and sqrt(2)
  const int exponent = (bits_as<int>(u) - 0x3f3504f3) >> 23;
  const float m = bits_as<float>(bits_as<int>(u) - exponent * (1 << 23));
  const float excess = exponent == 0 ? -distance : m - 1.0f;
  const float z = excess / (2.0f + excess), zz = z * z;  // log m = 2 atanh z
  const float series = 1.0f + zz * (1.0f / 3 + zz * (1.0f / 5 + zz * (1.0f / 7 + zz * (1.0f / 9))));
  return -(2.0f * z * series + float(exponent) * 0.693147181f);
}

}  // namespace draftwire
