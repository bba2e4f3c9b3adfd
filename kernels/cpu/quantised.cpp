// A panel is 32 outputs. It lies in spans of 256 inputs, each with its factors and then its codes,
// so that a product reads one stream. A group's codes are unpacked into registers once, and all the
// rows then pass by them: a few rows cost what one does, and many run at the speed of the
// arithmetic. The sums wait in L1 between groups.
#include "quantised.h"

#include <numeric>

#include "groups.h"
#include "panels.h"
#include "require.h"

namespace draftwire {
namespace {

constexpr int kPanel = 32, kPanelVectors = kPanel / kLanes;
constexpr int kSpan = 256, kSpanGroups = kSpan / kGroup;
constexpr int kVectors = kRegisters / 16;  // those of a group whose codes are unpacked at once
constexpr int kTileRows = 4;               // several hide the latency of a row's sums
constexpr int kBlockRows = 48;             // the rows that share one read of the weights
constexpr int kFewRows = 3;  // with so few, memory binds, and a core needs two streams to draw it
constexpr int kPrefetchBytes = 2048, kLine = 64;

// A span's scales or offsets, for each group or half of one.
using Decoded = Vec[2 * kSpanGroups][kPanelVectors];

template <FactorType Type>
Vec widen_factor(const char* from) {
  const auto* bytes = reinterpret_cast<const int8_t*>(from);
  const auto* words = reinterpret_cast<const uint16_t*>(from);
  if constexpr (Type == FactorType::kInt8) return widen(bytes);
  if constexpr (Type == FactorType::kFloat16) return widen_fp16(words);
  if constexpr (Type == FactorType::kBFloat16) return Vec(spread(words) << 16);
  if constexpr (Type == FactorType::kFloat32) return load(reinterpret_cast<const float*>(from));
  const Ints exponents = __builtin_convertvector(widen(bytes), Ints) & 255;
  return Vec(exponents << 23 | ((exponents == 0) & 1 << 22));  // 2 ** (exponent - 127)
}

// Where a factor lies in each span, as [column][output].
struct HeldFactor {
  FactorType type;
  int columns, at;

  int bytes() const { return columns * kPanel * size_of(type); }

  void pack(const Factor& from, int inputs, int output, int first, char* span) const {
    const int size = size_of(type), last = ceil_div(inputs, from.width) - 1;
    const char* row = static_cast<const char*>(from.values) + size_t(output) * (last + 1) * size;
    for (int column = 0; column < columns; ++column) {
      const int source = std::min(last, (first + column * kSpan / columns) / from.width);
      std::memcpy(span + at + (column * kPanel + output % kPanel) * size, row + source * size,
                  size);
    }
  }
};

// The product of `unit` and the factors, for each of the equal steps of a span.
template <int Steps>
void decode(const std::vector<HeldFactor>& factors, float unit, const char* span, Decoded& out) {
  for (const HeldFactor& factor : factors) {
    with_constant<5>(int(factor.type) + 1, [&](auto number) {
      constexpr auto kType = FactorType(number - 1);
      const bool is_first = &factor == factors.data();
      const int shift = std::countr_zero(unsigned(Steps / factor.columns));
      for (int step = 0; step < Steps; ++step) {
        for (int v = 0; v < kPanelVectors; ++v) {
          const int place = (step >> shift) * kPanel + v * kLanes;
          const Vec values = widen_factor<kType>(span + factor.at + place * size_of(kType));
          out[step][v] = values * (is_first ? broadcast(unit) : out[step][v]);
        }
      }
    });
  }
}

// The kinds of code. Each has a `multiply`, which adds one group's products to the sums of all the
// rows, for kVectors vectors of a panel. Pointers to vectors step by kPanelVectors.

// Whole numbers, or with `Table`, the indices of some. Only 6 bits have a scale for each half.
template <int Width, bool Table, bool Offsets, template <int> class AnyDots>
struct Integers {
  using Codes = PackedCodes<Width>;
  using Inputs = RoundedInputs;
  using Dots = AnyDots<Table ? 8 : Width>;
  static constexpr int kParts = Width == 6 ? 2 : 1, kBias = Dots::kBias;
  static constexpr bool kHasOffsets = Offsets;

  static Bits unpack(const Codes& codes, int quad, const uint8_t* table) {
    return Table ? look_up(table, codes.get(quad)) : codes.get(quad);
  }

  static Vec values(const Codes& codes, int k, const uint8_t* table) {
    return __builtin_convertvector(Ints(unpack(codes, k / 4, table) >> k % 4 * 8 & 255), Vec);
  }

  static void multiply(const Codes* codes, const uint8_t* table, const Vec* scales,
                       const Vec* offsets, const Inputs* x, int rows, Vec* sums) {
    Bits weights[kVectors][kGroupQuads];
    Vec scale[kParts][kVectors], offset[kVectors] = {};
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 8
      for (int q = 0; q < kGroupQuads; ++q)
        weights[v][q] = unpack(codes[v], q, table) ^ kBias * kEachByte;
      for (int part = 0; part < kParts; ++part) scale[part][v] = scales[part * kPanelVectors + v];
      if (Offsets) offset[v] = offsets[v];
    }
    const auto tile = [&]<int Rows>() __attribute__((always_inline)) {
      constexpr int kCount = Rows * kVectors, kPartQuads = kGroupQuads / kParts;
      Vec scaled[kCount];
#pragma GCC unroll 2
      for (int part = 0; part < kParts; ++part) {
        Ints dots[kCount];
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) dots[i] = Ints{} + x[i / kVectors].starts[part];
#pragma GCC unroll 8
        for (int q = part * kPartQuads; q < (part + 1) * kPartQuads; q += Dots::kQuads) {
#pragma GCC unroll 8
          for (int i = 0; i < kCount; ++i)
            dots[i] = Dots::add(dots[i], &weights[i % kVectors][q], x[i / kVectors].codes + 4 * q);
        }
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) {
          const Vec whole = __builtin_convertvector(dots[i], Vec), own = scale[part][i % kVectors];
          scaled[i] = part ? multiply_add(whole, own, scaled[i]) : whole * own;
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) {
        const int r = i / kVectors, v = i % kVectors;
        if (Offsets) scaled[i] = multiply_add(offset[v], broadcast(x[r].sum), scaled[i]);
        Vec& sum = sums[r * kPanelVectors + v];
        sum = multiply_add(scaled[i], broadcast(x[r].scale), sum);
      }
      x += Rows, sums += Rows * kPanelVectors, rows -= Rows;
    };
    while (rows >= kTileRows) tile.template operator()<kTileRows>();
    if (rows >= 2) tile.template operator()<2>();
    if (rows) tile.template operator()<1>();
  }
};

// FP8 numbers are too wide for bytes, so they are multiplied in fp32, eight inputs at a time.
struct Floats {
  using Codes = PackedCodes<8>;
  using Inputs = FloatInputs;
  static constexpr int kParts = 1, kBias = 0;
  static constexpr bool kHasOffsets = false;

  static Vec values(const Codes& codes, int k, const uint8_t*) {
    return widen_fp8(codes.get(k / 4), k % 4);
  }

  static void multiply(const Codes* codes, const uint8_t*, const Vec* scales, const Vec*,
                       const Inputs* x, int rows, Vec* sums) {
    for (int first = 0; first < kGroup; first += 8) {
      Vec weights[kVectors][8];
#pragma GCC unroll 16
      for (int i = 0; i < 8 * kVectors; ++i)
        weights[i / 8][i % 8] = widen_fp8(codes[i / 8].get(first / 4 + i % 8 / 4), i % 4);
      for (int r = 0; r < rows; ++r) {
        Vec dots[kVectors] = {};
#pragma GCC unroll 16
        for (int i = 0; i < 8 * kVectors; ++i) {
          const int k = i / kVectors, v = i % kVectors;
          dots[v] = multiply_add(weights[v][k], broadcast(x[r].values[first + k]), dots[v]);
        }
        for (int v = 0; v < kVectors; ++v) {
          Vec& sum = sums[r * kPanelVectors + v];
          sum = multiply_add(dots[v], scales[v], sum);
        }
      }
    }
  }
};

template <class Kind>
class Quantised : public Matrix {
  using Codes = typename Kind::Codes;
  using Inputs = typename Kind::Inputs;
  static constexpr int kSteps = kSpanGroups * Kind::kParts;
  static constexpr size_t kGroupBytes = kPanelVectors * sizeof(Codes);

 public:
  Quantised(const QuantisedWeights& weights, std::vector<float> bias)
      : Matrix(weights.outputs, weights.inputs, std::move(bias)),
        panels_(ceil_div(outputs, kPanel)),
        groups_(ceil_div(inputs, kGroup)),
        zero_(weights.coding.table.empty() ? weights.coding.zero : 128),
        unit_(weights.coding.unit),
        order_(weights.order) {
    if (!weights.coding.table.empty()) {
      for (int code = 0; code < 16; ++code) table_[code] = weights.coding.table[code] + 128;
    }
    scales_ = place(weights.scales), offsets_ = place(weights.offsets);
    panel_bytes_ = ceil_div(inputs, kSpan) * factor_bytes_ + groups_ * kGroupBytes;
    memory_ = allocate(panels_ * panel_bytes_);
    parallel_for(panels_, [&](int panel) {
      for (int first = 0; first < inputs; first += kSpan) pack(weights, panel, first);
    });
  }

  void apply(const float* x, int rows, float* out, int stride) const override {
    const std::vector<int> starts = run_starts(panels_, 2);
    const int blocks = ceil_div(rows, kBlockRows);
    for (int block = 0; block < blocks; ++block) {
      const size_t first = size_t(rows) * block / blocks;
      const int count = size_t(rows) * (block + 1) / blocks - first;
      const Inputs* groups = in_groups(x + first * inputs, count);
      const Destination to{out + first * stride, bias(), outputs, stride};
      parallel_for(starts.size() - 1, [&](int run) {
        const int start = starts[run], end = starts[run + 1];
        const int half = count <= kFewRows ? (end - start) / 2 : 0;
        for (int panel = start; panel < start + half; ++panel) {
          if (count == 1)  // as a constant, so that the sums stay in registers
            multiply<2>(panel, half, groups, std::integral_constant<int, 1>(), to);
          else
            multiply<2>(panel, half, groups, count, to);
        }
        for (int panel = start + 2 * half; panel < end; ++panel)
          multiply<1>(panel, 0, groups, count, to);
      });
    }
  }

  void read_row(int output, float* out) const override {
    const int v = output % kPanel / kLanes;
    Decoded scales, offsets;
    for (int k = 0; k < inputs; ++k) {
      char* own = span(output / kPanel, k);
      if (k % kSpan == 0) decode_span(own, scales, offsets);
      const int step = k % kSpan * kSteps / kSpan;
      const Vec values = Kind::values(codes(own, k % kSpan / kGroup)[v], k % kGroup, table_);
      Vec weights = (values - float(zero_)) * scales[step][v];
      if (Kind::kHasOffsets) weights += offsets[step][v];
      out[order_.empty() ? k : order_[k]] = weights[output % kLanes];
    }
  }

 private:
  char* span(int panel, int input) const {
    const size_t span_bytes = factor_bytes_ + kSpanGroups * kGroupBytes;
    return static_cast<char*>(memory_.get()) + panel * panel_bytes_ + input / kSpan * span_bytes;
  }

  Codes* codes(char* span, int group) const {
    return reinterpret_cast<Codes*>(span + factor_bytes_ + group * kGroupBytes);
  }

  // A factor that is wider than a span, or does not divide one, is repeated.
  std::vector<HeldFactor> place(const std::vector<Factor>& factors) {
    std::vector<HeldFactor> held;
    for (const Factor& factor : factors) {
      const int columns = factor.width >= inputs ? 1 : kSpan / std::gcd(factor.width, kSpan);
      require(columns <= kSteps, "a factor must cover a multiple of 32 inputs, or 16 for 6 bits");
      held.push_back({factor.type, columns, int(factor_bytes_)});
      factor_bytes_ += ceil_div(held.back().bytes(), sizeof(Bits)) * sizeof(Bits);
    }
    return held;
  }

  void pack(const QuantisedWeights& weights, int panel, int first) {
    char* own = span(panel, first);
    const int count = std::min(kSpan, inputs - first);
    uint32_t quads[kPanel][kSpan / 4] = {};
    for (int output = panel * kPanel; output < std::min(outputs, (panel + 1) * kPanel); ++output) {
      std::memcpy(quads[output % kPanel], weights.codes + size_t(output) * inputs + first, count);
      for (size_t i = 0; i < scales_.size(); ++i)
        scales_[i].pack(weights.scales[i], inputs, output, first, own);
      for (size_t i = 0; i < offsets_.size(); ++i)
        offsets_[i].pack(weights.offsets[i], inputs, output, first, own);
    }
    for (int quad = 0; quad < ceil_div(count, 4); ++quad) {
      for (int v = 0; v < kPanelVectors; ++v) {
        Bits lanes;
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = quads[v * kLanes + lane][quad];
        codes(own, quad / kGroupQuads)[v].set(quad % kGroupQuads, lanes);
      }
    }
  }

  // Gives [group][row]. Inputs past the last are zero.
  const Inputs* in_groups(const float* x, int rows) const {
    thread_local std::vector<Inputs> scratch;
    if (scratch.size() < size_t(rows) * groups_) scratch.resize(size_t(rows) * groups_);
    Inputs* groups = scratch.data();
    const int tasks = ceil_div(rows * groups_, 1024);
    parallel_for(tasks, [&](int task) {
      for (int g = groups_ * task / tasks; g < groups_ * (task + 1) / tasks; ++g) {
        const int first = g * kGroup, count = std::min(kGroup, inputs - first);
        for (int r = 0; r < rows; ++r) {
          const float *row = x + size_t(r) * inputs, *own = row + first;
          float gathered[kGroup];
          if (count < kGroup || !order_.empty()) {
            for (int k = 0; k < kGroup; ++k)
              gathered[k] = k >= count ? 0 : order_.empty() ? own[k] : row[order_[first + k]];
            own = gathered;
          }
          groups[g * rows + r].set(own, zero_ - Kind::kBias, Kind::kParts);
        }
      }
    });
    return groups;
  }

  void decode_span(const char* span, Decoded& scales, Decoded& offsets) const {
    decode<kSteps>(scales_, unit_, span, scales);
    if (Kind::kHasOffsets) decode<kSteps>(offsets_, 1, span, offsets);
  }

  // So many panels side by side, each `apart` from the last.
  template <int Panels, class Count>
  __attribute__((flatten, noinline)) void multiply(int panel, int apart, const Inputs* x,
                                                   Count rows, const Destination& to) const {
    Vec sums[Panels][(!std::is_integral_v<Count> ? 1
                      : Panels > 1               ? kFewRows
                                                 : kBlockRows) *
                     kPanelVectors];
    for (int p = 0; p < Panels; ++p) std::fill_n(sums[p], rows * kPanelVectors, Vec{});
    Decoded scales[Panels], offsets[Panels];
    const auto prefetch = [](const void* from, size_t bytes) {
      for (size_t at = 0; at < bytes; at += kLine)
        __builtin_prefetch(static_cast<const char*>(from) + kPrefetchBytes + at);
    };
    for (int first = 0; first < groups_; first += kSpanGroups) {
      char* own[Panels];
      for (int p = 0; p < Panels; ++p) {
        own[p] = span(panel + p * apart, first * kGroup);
        prefetch(own[p], factor_bytes_);
        decode_span(own[p], scales[p], offsets[p]);
      }
      for (int g = 0; g < std::min(kSpanGroups, groups_ - first); ++g, x += rows) {
        for (int p = 0; p < Panels; ++p) {
#pragma GCC unroll 4
          for (int v = 0; v < kPanelVectors; v += kVectors) {
            const Codes* packed = codes(own[p], g) + v;
            prefetch(packed, kVectors * sizeof(Codes));
            Kind::multiply(packed, table_, &scales[p][g * Kind::kParts][v], &offsets[p][g][v], x,
                           rows, sums[p] + v);
          }
        }
      }
    }
    for (int p = 0; p < Panels; ++p)
      to.write(0, rows, (panel + p * apart) * kPanel, kPanelVectors, sums[p]);
  }

  const int panels_, groups_, zero_;
  const float unit_;
  const std::vector<int> order_;
  uint8_t table_[16] = {};  // made unsigned
  std::vector<HeldFactor> scales_, offsets_;
  size_t factor_bytes_ = 0, panel_bytes_;
  std::shared_ptr<void> memory_;
};

template <template <int> class Dots>
std::shared_ptr<const Matrix> with_dots(const QuantisedWeights& weights, std::vector<float> bias) {
  const auto make = [&]<class Kind>(Kind) -> std::shared_ptr<const Matrix> {
    require(Kind::kHasOffsets != weights.offsets.empty(), "these codes can have no offsets");
    return std::make_shared<Quantised<Kind>>(weights, std::move(bias));
  };
  const auto whole = [&]<int Width>() {
    return weights.offsets.empty() ? make(Integers<Width, false, false, Dots>())
                                   : make(Integers<Width, false, true, Dots>());
  };
  const Coding& coding = weights.coding;
  if (coding.is_float) return make(Floats());
  if (!coding.table.empty()) return make(Integers<4, true, false, Dots>());
  if (coding.bits == 4) return whole.template operator()<4>();
  if (coding.bits == 5) return whole.template operator()<5>();
  if (coding.bits == 6) return make(Integers<6, false, false, Dots>());
  require(coding.bits == 8, "codes must have 4, 5, 6 or 8 bits");
  return whole.template operator()<8>();
}

}  // namespace

std::shared_ptr<const Matrix> quantised_matrix(const QuantisedWeights& weights,
                                               std::vector<float> bias, bool plain) {
  static const bool kHasDots = has_dot_instructions();
  const size_t entries = weights.coding.table.size();
  require(!entries || (entries == 16 && weights.coding.bits == 4), "a table is for 4 bits");
  require(!weights.scales.empty(), "there must be a scale");
  return plain || !kHasDots ? with_dots<PlainDots>(weights, std::move(bias))
                            : with_dots<FusedDots>(weights, std::move(bias));
}

}  // namespace draftwire
