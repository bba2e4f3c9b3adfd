// Weights lie in panels of two vectors' worth of outputs, as [panel][input][output], and are
// read from memory once a call. A tile of rows is multiplied by each weight while it is in a
// register, so that a few rows cost what one does: the time to read the weights.
#include "linear.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "simd.h"
#include "threads.h"

namespace draftwire {
namespace {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;  // two accumulators a row
constexpr int kBlockRows = 16 * kTileRows;            // the rows that share one read of the weights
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

// Multiplies Rows rows by Panels panels. Meanwhile it prefetches from `ahead`, at `pace` bytes an
// input.
template <int Rows, int Panels, class Slice>
__attribute__((noinline)) void tile(const Product& product, const Slice* slices, int row, int panel,
                                    const char* ahead, size_t pace) {
  const size_t inputs = product.inputs;
  const float* x = product.x + row * inputs;
  const Slice* weights = slices + panel * inputs;
  Vec low[Rows][Panels] = {}, high[Rows][Panels] = {};
#pragma GCC unroll 2
  for (size_t k = 0; k < inputs; ++k, ahead += pace) {
#pragma GCC unroll 4
    for (int p = 0; p < Panels; ++p) {
      __builtin_prefetch(ahead + p * inputs * sizeof(Slice));
      const Slice& slice = weights[p * inputs + k];
      const Vec weight_low = slice.low(), weight_high = slice.high();
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        const Vec value = broadcast(x[r * inputs + k]);
        low[r][p] = multiply_add(value, weight_low, low[r][p]);
        high[r][p] = multiply_add(value, weight_high, high[r][p]);
      }
    }
  }
  Vec sums[Rows][2 * Panels];  // a copy, so that the accumulators stay in registers above
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int p = 0; p < Panels; ++p) sums[r][2 * p] = low[r][p], sums[r][2 * p + 1] = high[r][p];
  }
  for (int r = 0; r < Rows; ++r) {
    for (int v = 0; v < 2 * Panels; ++v)
      product.write(row + r, panel * kPanel + v * kLanes, sums[r][v]);
  }
}

// One tile holds all the rows, and memory binds. Very few rows take several panels at once, which
// hides the latency of their sums.
template <int Rows, class Slice>
void stream(const Product& product, const Slice* slices, int panel, int end) {
  constexpr int kPanels = Rows == 1 ? 4 : Rows < kTileRows / 2 ? 2 : 1;
  const auto ahead = [&] {
    const Slice* current = slices + size_t(panel) * product.inputs;
    return reinterpret_cast<const char*>(current) + kPrefetchBytes / kPanels;
  };
  for (; panel + kPanels <= end; panel += kPanels) {
    tile<Rows, kPanels>(product, slices, 0, panel, ahead(), sizeof(Slice));
  }
  for (; panel < end; ++panel) tile<Rows, 1>(product, slices, 0, panel, ahead(), sizeof(Slice));
}

// Several tiles reuse a panel from cache, and arithmetic binds. Each fetches its share of the next
// panel.
template <class Slice>
void reuse(const Product& product, const Slice* slices, int rows, int panel, int end) {
  const int tiles = ceil_div(rows, kTileRows);
  const size_t pace = ceil_div(sizeof(Slice), tiles);
  for (; panel < end; ++panel) {
    const char* next = reinterpret_cast<const char*>(slices + size_t(panel + 1) * product.inputs);
    for (int t = 0; t < tiles; ++t) {
      const int row = rows * t / tiles;
      const char* ahead = next + product.inputs * sizeof(Slice) * t / tiles;
      with_constant<kTileRows>(rows * (t + 1) / tiles - row, [&](auto height) {
        tile<height, 1>(product, slices, row, panel, ahead, pace);
      });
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
    const Product product{x + first * inputs,
                          bias_.empty() ? nullptr : bias_.data(),
                          scales_.empty() ? nullptr : scales_.data(),
                          out + first * outputs,
                          inputs,
                          outputs};
    with_slices(type_, panels_.get(), [&](const auto* slices) {
      parallel_for(starts.size() - 1, [&](int run) {
        if (count > kTileRows) return reuse(product, slices, count, starts[run], starts[run + 1]);
        with_constant<kTileRows>(count, [&](auto height) {
          stream<height>(product, slices, starts[run], starts[run + 1]);
        });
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
