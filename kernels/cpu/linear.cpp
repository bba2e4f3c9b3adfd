// Weights lie in panels of two vectors' worth of outputs, as [panel][input][output], and are
// read from memory once a call. A tile of rows is multiplied by each weight while it is in a
// register, so that a few rows cost what one does: the time to read the weights.
#include "linear.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "scratch.h"
#include "simd.h"
#include "threads.h"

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

struct Int8Slice {
  using Stored = int8_t;
  int8_t halves[2][kLanes];

  Vec low() const { return widen(halves[0]); }
  Vec high() const { return widen(halves[1]); }
  void set(int lane, Stored low, Stored high) { halves[0][lane] = low, halves[1][lane] = high; }
};

template <class F>
void with_slices(WeightType type, void* panels, F f) {
  if (type == WeightType::kBFloat16)
    f(static_cast<BFloat16Slice*>(panels));
  else if (type == WeightType::kInt8)
    f(static_cast<Int8Slice*>(panels));
  else
    f(static_cast<Float32Slice*>(panels));
}

std::shared_ptr<void> allocate(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

struct Product {
  const float* x;
  const float *bias, *scales;
  float* out;
  int inputs, outputs;

  // `sums` is [rows][vectors].
  void write(int row, int rows, int panel, int vectors, const Vec* sums) const {
    for (int r = row; r < row + rows; ++r) {
      for (int v = 0; v < vectors; ++v) write(r, panel * kPanel + v * kLanes, *sums++);
    }
  }

  void write(int row, int output, Vec sums) const {
    const auto finish = [&](int count) {
      float* to = out + size_t(row) * outputs + output;
      if (scales) sums *= load(scales + output, count);
      if (bias) sums += load(bias + output, count);
      store(to, sums, count);
    };
    if (output + kLanes <= outputs)
      finish(kLanes);
    else if (output < outputs)
      finish(outputs - output);
  }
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
    product.write(0, Rows, panel, 2 * Panels, sums);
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
          if (is_last) product.write(row, height, panel, 2, sums);
        });
      }
    }
  }
}

// Cuts the panels into runs that shrink towards the end: long runs stream well, and short ones
// let the threads finish together.
std::vector<int> run_starts(int panels) {
  std::vector<int> starts{0};
  while (starts.back() < panels) {
    const int share = (panels - starts.back()) / (2 * thread_count());
    starts.push_back(std::min(panels, starts.back() + std::max(4, share / 4 * 4)));
  }
  return starts;
}

}  // namespace

Linear::Linear(const void* weight, WeightType type, const float* bias, const float* scales,
               int outputs, int inputs)
    : outputs(outputs),
      inputs(inputs),
      type_(type),
      bias_(bias, bias ? bias + outputs : bias),
      scales_(scales, scales ? scales + outputs : scales) {
  const int panels = ceil_div(outputs, kPanel);
  with_slices(type, nullptr, [&]<class Slice>(Slice*) {
    panels_ = allocate(size_t(panels) * inputs * sizeof(Slice));
    const auto stored = [&](int output, int k) -> typename Slice::Stored {
      const auto* source = static_cast<const typename Slice::Stored*>(weight);
      return output < outputs ? source[size_t(output) * inputs + k] : 0;
    };
    parallel_for(panels, [&](int panel) {
      Slice* slices = static_cast<Slice*>(panels_.get()) + size_t(panel) * inputs;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int output = panel * kPanel + lane;
        for (int k = 0; k < inputs; ++k)
          slices[k].set(lane, stored(output, k), stored(output + kLanes, k));
      }
    });
  });
}

void Linear::apply(const float* x, int rows, float* out) const {
  const std::vector<int> starts = run_starts(ceil_div(outputs, kPanel));
  const int blocks = ceil_div(rows, kBlockRows);
  for (int block = 0; block < blocks; ++block) {
    const size_t first = size_t(rows) * block / blocks;
    const int count = size_t(rows) * (block + 1) / blocks - first;
    const bool packs = pays_to_pack(count, inputs);
    const Product product{packs ? pack(x + first * inputs, count, inputs) : x + first * inputs,
                          bias_.empty() ? nullptr : bias_.data(),
                          scales_.empty() ? nullptr : scales_.data(),
                          out + first * outputs,
                          inputs,
                          outputs};
    with_slices(type_, panels_.get(), [&](const auto* slices) {
      parallel_for(starts.size() - 1, [&](int run) {
        const int begin = starts[run], end = starts[run + 1];
        if (packs) {
          for (int panel = begin; panel < end; panel += kGroup)
            reuse<true>(product, slices, count, panel, std::min(end, panel + kGroup));
        } else if (count > kTileRows) {
          reuse<false>(product, slices, count, begin, end);
        } else {
          with_constant<kTileRows>(
              count, [&](auto height) { stream<height>(product, slices, begin, end); });
        }
      });
    });
  }
}

void Linear::read_row(int output, float* out) const {
  with_slices(type_, panels_.get(), [&](const auto* slices) {
    slices += size_t(output / kPanel) * inputs;
    const bool is_low = output % kPanel < kLanes;
    const float scale = scales_.empty() ? 1 : scales_[output];
    for (int k = 0; k < inputs; ++k)
      out[k] = scale * (is_low ? slices[k].low() : slices[k].high())[output % kLanes];
  });
}

}  // namespace draftwire
