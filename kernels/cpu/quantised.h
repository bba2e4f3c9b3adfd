// Quantised matrices, held at their stored size. See Quantised in draftwire/weights/quantised.py.
#pragma once

#include <cstdint>

#include "linear.h"

namespace draftwire {

// What a code stands for, in units of `unit`: its own value less `zero`, its entry in `table`, or
// an FP8 number.
struct Coding {
  int bits, zero;
  std::vector<int8_t> table;
  float unit;
  bool is_float;
};

enum class FactorType { kInt8, kExponent, kFloat16, kBFloat16, kFloat32 };

constexpr int size_of(FactorType type) {
  return type == FactorType::kFloat32 ? 4 : type >= FactorType::kFloat16 ? 2 : 1;
}

// One number for each output and each `width` inputs.
struct Factor {
  const void* values;
  FactorType type;
  int width;
};

// A weight is its code's value times the product of its scales, plus the product of its offsets.
struct QuantisedWeights {
  Coding coding;
  const uint8_t* codes;  // [outputs, inputs], one to a byte
  int outputs, inputs;
  std::vector<Factor> scales, offsets;
  std::vector<int> order;  // the input that each column takes, or empty if they are in order
};

// Copies the weights. With `plain`, it uses none of the CPU's dot-product instructions.
std::shared_ptr<const Matrix> quantised_matrix(const QuantisedWeights& weights,
                                               std::vector<float> bias, bool plain);

}  // namespace draftwire
