// Weights lie in panels of two vectors' worth of outputs, as [panel][input][output], and are
// read from memory once a call. A tile of rows is multiplied by each weight while it is in a
// register, so that a few rows cost what one does: the time to read the weights.
#include "dense.h"

#include "panels.h"
#include "scratch.h"

namespace draftwire {
namespace {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;  // two accumulators a row
constexpr int kBlockRows = 16 * kTileRows;            // the rows that share one read of the weights
constexpr int kSpan = 256;  // inputs: a span of a panel stays in L1, and one of a block in L2
constexpr int kGroup = 8;   // the panels that share one read of a block's span
constexpr int kPackedAhead = 128;  // floats
// In flight over all of a tile's panels. Wide vectors use them up faster.
constexpr int kPrefetchBytes = kLanes == 16 ? 8192 : 2048;

// The weights of one input in one panel. Outputs j and j + kLanes share a 32-bit word, so that
// a shift and a mask widen them.
struct BFloat16Slice {
  using Stored = uint16_t;
  Bits words;

  Vec low() const { return Vec(words << 16); }
  Vec high() const { return Vec(words & 0xffff0000u); }
  void set(int lane, Stored low, Stored high) { words[lane] = low | uint32_t(high) << 16; }
};

struct Float32Slice {
  using Stored = float;
  Vec halves[2];

  Vec low() const { return halves[0]; }
  Vec high() const { return halves[1]; }
  void set(int lane, Stored low, Stored high) { halves[0][lane] = low, halves[1][lane] = high; }
};

struct Float16Slice {
  using Stored = uint16_t;
  uint16_t halves[2][kLanes];

  Vec low() const { return widen_fp16(halves[0]); }
  Vec high() const { return widen_fp16(halves[1]); }
  void set(int lane, Stored low, Stored high) { halves[0][lane] = low, halves[1][lane] = high; }
};

struct Product {
  const float* x;
  int inputs;
  Destination to;
};

// Adds the products over `count` inputs to `sums` [Rows][2 * Panels]. `x` is [count][Rows] if
// Packed, else [Rows][count]. Meanwhile it prefetches from `ahead`, at `pace` bytes an input.
template <int Rows, int Panels, bool Packed, class Slice>
__attribute__((noinline)) void tile(const float* x, const Slice* weights, size_t count, Vec* sums,
                                    const char* ahead, size_t pace) {
  Vec held[Rows * Panels * 2];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Panels * 2; ++i) held[i] = sums[i];
#pragma GCC unroll 2
  for (size_t k = 0; k < count; ++k, ahead += pace) {
    if (Packed) __builtin_prefetch(x + k * Rows + kPackedAhead);
#pragma GCC unroll 4
    for (int p = 0; p < Panels; ++p) {
      __builtin_prefetch(ahead + p * count * sizeof(Slice), 0, Packed ? 2 : 3);  // to L2, or L1
      const Slice& slice = weights[p * count + k];
      const Vec low = slice.low(), high = slice.high();
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        const Vec value = broadcast(x[Packed ? k * Rows + r : r * count + k]);
        const int i = (r * Panels + p) * 2;
        held[i] = multiply_add(value, low, held[i]);
        held[i + 1] = multiply_add(value, high, held[i + 1]);
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Panels * 2; ++i) sums[i] = held[i];
}

// How many panels a tile of few rows takes at once. Several hide the latency of its sums. They also
// make a Xeon read memory faster, by a quarter from one to four, so AVX-512 fills its registers.
constexpr int panels_at_once(int rows) {
  if (kLanes == 16) return 4 * rows <= kTileRows ? 4 : 2 * rows <= kTileRows ? 2 : 1;
  return rows == 1 ? 4 : rows < kTileRows / 2 ? 2 : 1;
}

// One tile holds all the rows, and memory binds.
template <int Rows, class Slice>
void stream(const Product& product, const Slice* slices, int panel, int end) {
  constexpr int kPanels = panels_at_once(Rows);
  const auto take = [&]<int Panels>() {
    const Slice* weights = slices + size_t(panel) * product.inputs;
    const char* ahead = reinterpret_cast<const char*>(weights) + kPrefetchBytes / kPanels;
    Vec sums[Rows * Panels * 2] = {};
    tile<Rows, Panels, false>(product.x, weights, product.inputs, sums, ahead, sizeof(Slice));
    product.to.write(0, Rows, panel * kPanel, 2 * Panels, sums);
  };
  for (; panel + kPanels <= end; panel += kPanels) take.template operator()<kPanels>();
  for (; panel < end; ++panel) take.template operator()<1>();
}

// The rows are shared evenly among as few tiles as hold them.
int first_row(int tile, int rows) { return rows * tile / ceil_div(rows, kTileRows); }

// Wide rows overflow the L2 cache, and often lie a multiple of 4 KB apart, where more than eight
// overflow one set of L1. With narrow rows or low tiles, the copy costs more than it saves.
bool pays_to_pack(int rows, int inputs) { return std::min(rows, kTileRows) > 8 && inputs >= 2048; }

// Copies x [rows][inputs] to [span][tile][input][row], the order in which `reuse` reads it.
const float* pack(const float* x, int rows, int inputs) {
  thread_local Scratch scratch;
  float* packed = scratch.rows(rows, inputs);
  parallel_for(ceil_div(inputs, kSpan), [&](int span) {
    const int start = span * kSpan, end = std::min(start + kSpan, inputs);
    float* to = packed + size_t(start) * rows;
    for (int t = 0; t < ceil_div(rows, kTileRows); ++t) {
      const size_t row = first_row(t, rows);
      with_constant<kTileRows>(first_row(t + 1, rows) - row, [&](auto height) {
        for (int k = start; k < end; ++k) {
          for (int r = 0; r < height; ++r) *to++ = x[(row + r) * inputs + k];
        }
      });
    }
  });
  return packed;
}

// Several tiles reuse the weights from cache, and arithmetic binds. Each fetches its share of the
// weights that come next. A sum waits in memory between spans, which changes no bit.
template <bool Packed, class Slice>
void reuse(const Product& product, const Slice* slices, int rows, int first, int end) {
  const int tiles = ceil_div(rows, kTileRows), inputs = product.inputs;
  const int span = Packed ? kSpan : inputs;
  const size_t pace = ceil_div(sizeof(Slice), tiles);
  const auto weights = [&](size_t panel, int start) { return slices + panel * inputs + start; };
  thread_local std::vector<Vec> partial(Packed ? kGroup * kBlockRows * 2 : kTileRows * 2);
  for (int start = 0; start < inputs; start += span) {
    const int count = std::min(span, inputs - start);
    const bool is_last = start + count == inputs;
    const Slice* after = is_last ? weights(end, 0) : weights(first, start + count);
    for (int panel = first; panel < end; ++panel) {
      const auto* next =
          reinterpret_cast<const char*>(panel + 1 < end ? weights(panel + 1, start) : after);
      for (int t = 0; t < tiles; ++t) {
        const int row = first_row(t, rows);
        const float* x = product.x + size_t(start) * rows + size_t(row) * count;
        const char* ahead = next + count * sizeof(Slice) * t / tiles;
        Vec* sums = &partial[Packed ? ((panel - first) * rows + row) * 2 : 0];
        with_constant<kTileRows>(first_row(t + 1, rows) - row, [&](auto height) {
          if (start == 0) std::fill_n(sums, 2 * height, Vec{});
          tile<height, 1, Packed>(x, weights(panel, start), count, sums, ahead, pace);
          if (is_last) product.to.write(row, height, panel * kPanel, 2, sums);
        });
      }
    }
  }
}

template <class Slice>
class Dense : public Matrix {
 public:
  Dense(const void* weight, int outputs, int inputs, std::vector<float> bias)
      : Matrix(outputs, inputs, std::move(bias)),
        panels_(ceil_div(outputs, kPanel)),
        memory_(allocate(size_t(panels_) * inputs * sizeof(Slice))) {
    const auto stored = [&](int output, int k) -> typename Slice::Stored {
      const auto* source = static_cast<const typename Slice::Stored*>(weight);
      return output < outputs ? source[size_t(output) * inputs + k] : 0;
    };
    parallel_for(panels_, [&](int panel) {
      Slice* own = slices() + size_t(panel) * inputs;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int output = panel * kPanel + lane;
        for (int k = 0; k < inputs; ++k)
          own[k].set(lane, stored(output, k), stored(output + kLanes, k));
      }
    });
  }

  void apply(const float* x, int rows, float* out, int stride) const override {
    const std::vector<int> starts = run_starts(panels_, 4);
    const int blocks = ceil_div(rows, kBlockRows);
    for (int block = 0; block < blocks; ++block) {
      const size_t first = size_t(rows) * block / blocks;
      const int count = size_t(rows) * (block + 1) / blocks - first;
      const bool packs = pays_to_pack(count, inputs);
      const Product product{packs ? pack(x + first * inputs, count, inputs) : x + first * inputs,
                            inputs,
                            {out + first * stride, bias(), outputs, stride}};
      parallel_for(starts.size() - 1, [&](int run) {
        const int begin = starts[run], end = starts[run + 1];
        if (packs) {
          for (int panel = begin; panel < end; panel += kGroup)
            reuse<true>(product, slices(), count, panel, std::min(end, panel + kGroup));
        } else if (count > kTileRows) {
          reuse<false>(product, slices(), count, begin, end);
        } else {
          with_constant<kTileRows>(
              count, [&](auto height) { stream<height>(product, slices(), begin, end); });
        }
      });
    }
  }

  void read_row(int output, float* out) const override {
    const Slice* own = slices() + size_t(output / kPanel) * inputs;
    const bool is_low = output % kPanel < kLanes;
    for (int k = 0; k < inputs; ++k)
      out[k] = (is_low ? own[k].low() : own[k].high())[output % kLanes];
  }

 private:
  Slice* slices() const { return static_cast<Slice*>(memory_.get()); }

  const int panels_;
  const std::shared_ptr<void> memory_;
};

}  // namespace

std::shared_ptr<const Matrix> dense_matrix(const void* weight, WeightType type, int outputs,
                                           int inputs, std::vector<float> bias) {
  if (type == WeightType::kBFloat16)
    return std::make_shared<Dense<BFloat16Slice>>(weight, outputs, inputs, std::move(bias));
  if (type == WeightType::kFloat16)
    return std::make_shared<Dense<Float16Slice>>(weight, outputs, inputs, std::move(bias));
  return std::make_shared<Dense<Float32Slice>>(weight, outputs, inputs, std::move(bias));
}

}  // namespace draftwire
