// A few rows times quantised weights, which draftwire/backends/cuda/quantised.py launches.
//
// Memory binds it, so weights go from there to registers and on to the tensor cores, with no
// stop in shared memory. A block takes ROW_TILES * 8 rows and OUTPUT_TILES * 16 outputs, and its
// warps share out the inputs. The order of a sum's inputs is free, so each lane keeps to the 32
// whose codes it has loaded, on both sides of the product.
#include "codes.h"

using namespace draftwire;

constexpr int kWarps = THREADS / 32, kRows = 8 * ROW_TILES, kOutputs = 16 * OUTPUT_TILES;
constexpr int kQuad = 4;  // the lanes that share a row and an output, and so take four groups

PORTABLE int least(int a, int b) { return a < b ? a : b; }

struct ProductMemory {
  float sums[kWarps][kRows][kOutputs + 4];  // padded, so that the lanes write to different banks
  float table[16];
};

using Sums = float[OUTPUT_TILES][ROW_TILES][4];
using Groups = Group[2 * OUTPUT_TILES];  // of every eighth output

// `x` points at this lane's group in each of its rows.
PORTABLE void multiply(const Groups& groups, const Words<4>* const* x, const bool* has_x,
                       const float* table, Sums& sums) {
  UNROLL for (int eighth = 0; eighth < kGroup / 8; ++eighth) {
    Words<4> right[ROW_TILES];
    UNROLL for (int r = 0; r < ROW_TILES; ++r) right[r] = has_x[r] ? x[r][eighth] : Words<4>{};
    UNROLL for (int tile = 0; tile < OUTPUT_TILES; ++tile) {
      UNROLL for (int half = 0; half < 2; ++half) {
        u32 left[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          const Group& own = groups[2 * tile + i % 2];
          const int index = 8 * eighth + 4 * half + i / 2 * 2;
          left[i] = pair_of(FORMAT{}, own.weight(index, table), own.weight(index + 1, table));
        }
        UNROLL for (int r = 0; r < ROW_TILES; ++r) {
          multiply_tile(FORMAT{}, left, right[r].at + 2 * half, sums[tile][r]);
        }
      }
    }
  }
}

// The rows of `x` are padded with zeros to whole groups. A share is a block of rows, or with
// `bounds`, an expert: see experts.py. Blocks with the same outputs start together, and so share
// their weights in the L2 cache.
KERNEL product_kernel(const FORMAT* x, int rows, int inputs, int outputs, const u32* low,
                      const u32* high, const float* table, const void* scale, const void* rescale,
                      const void* offset, const void* reoffset, const float* bias, int shares,
                      const int* pairs, const int* bounds, int pairs_per_input, FORMAT* out) {
  ProductMemory& shared = block_memory<ProductMemory>();
  const Arrays arrays{low, high, scale, rescale, offset, reoffset};
  const int thread = thread_index(), warp = thread / 32, quad = thread % 32 / kQuad;
  const int lane = thread % kQuad, share = team_index() % shares;
  const int first_output = team_index() / shares * kOutputs, expert = bounds ? share * outputs : 0;
  const int groups = (inputs + kGroup - 1) / kGroup,
            start = bounds ? bounds[2 * share] : share * kRows;
  const int end = bounds ? bounds[2 * share + 1] : least(rows, start + kRows);
  const auto pair = [&](int row) { return u64(bounds ? pairs[row] : row); };
  const auto read = [&](Groups& to, int group) {
    UNROLL for (int i = 0; i < 2 * OUTPUT_TILES; ++i) {
      const int output = expert + least(first_output + 8 * i + quad, outputs - 1);
      to[i].read(arrays, output, least(group, groups - 1), inputs);
    }
  };
  if (HAS_TABLE && thread < 16) shared.table[thread] = table[thread];

  ROLLED for (int first_row = start; first_row < end; first_row += kRows) {
    Groups now, next;
    read(next, kQuad * warp + lane);
    barrier();  // the table is written, and the last rows' sums are read
    const Words<4>* sources[ROW_TILES];
    UNROLL for (int r = 0; r < ROW_TILES; ++r) {
      const u64 source = u32(pair(least(first_row + 8 * r + quad, end - 1))) / pairs_per_input;
      sources[r] = reinterpret_cast<const Words<4>*>(x + source * groups * kGroup);
    }
    Sums sums = {};
    ROLLED for (int first = kQuad * warp; first < groups; first += kQuad * kWarps) {
      UNROLL for (int i = 0; i < 2 * OUTPUT_TILES; ++i) now[i] = next[i];
      const int group = first + lane;
      if (first + kQuad * kWarps < groups) read(next, group + kQuad * kWarps);
      const Words<4>* own[ROW_TILES];
      bool has_x[ROW_TILES];
      UNROLL for (int r = 0; r < ROW_TILES; ++r) {
        own[r] = sources[r] + 4 * group;
        has_x[r] = first_row + 8 * r + quad < end && group < groups;
      }
      multiply(now, own, has_x, shared.table, sums);
    }

    UNROLL for (int i = 0; i < OUTPUT_TILES * ROW_TILES * 4; ++i) {
      const int tile = i / 4 / ROW_TILES, r = i / 4 % ROW_TILES;
      shared.sums[warp][8 * r + 2 * lane + i % 2][16 * tile + i % 4 / 2 * 8 + quad] =
          sums[tile][r][i % 4];
    }
    barrier();
    ROLLED for (int i = thread; i < least(kRows, end - first_row) * kOutputs; i += THREADS) {
      const int row = i / kOutputs, output = first_output + i % kOutputs;
      if (output >= outputs) continue;
      float sum = bias ? bias[expert + output] : 0;
      UNROLL for (int each = 0; each < kWarps; ++each) sum += shared.sums[each][row][i % kOutputs];
      out[pair(first_row + row) * outputs + output].bits = pair_of(FORMAT{}, sum, 0);
    }
  }
}
