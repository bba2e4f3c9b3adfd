// kernels/cuda/tensor_cores.h for host_gpu.cpp, written from PTX's manual.
#include "../../kernels/portable/logits.h"

namespace draftwire {

u32 masked_or(u32 bits, u32 mask, u32 others) { return (bits & mask) | others; }

void read_once(const u32* from, u32* to) {
  if (reinterpret_cast<u64>(from) % 16) std::terminate();
  std::memcpy(to, from, 16);
}

u32 rounded(Float16, float x) { return bits_as<unsigned short>(_Float16(x)); }
u32 rounded(BFloat16, float x) {
  const u32 bits = bits_as<u32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class Format>
u32 pair_of(Format format, float low, float high) {
  return rounded(format, low) | rounded(format, high) << 16;
}

template <class Format>
void multiply_tile(Format, const u32* left, const u32* right, float* sums) {
  struct Fragments {
    Format left[8], right[4];
  } own;
  std::memcpy(own.left, left, sizeof own.left);
  std::memcpy(own.right, right, sizeof own.right);
  const Fragments* all = share(own);
  const int lane = thread_index() % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      sums[i] += all[row % 8 * 4 + k % 8 / 2].left[k / 8 * 4 + row / 8 * 2 + k % 2].widen() *
                 all[column * 4 + k % 8 / 2].right[k / 8 * 2 + k % 2].widen();
    }
  }
}

}  // namespace draftwire
