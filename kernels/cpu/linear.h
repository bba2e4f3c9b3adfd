// The linear layer: bf16, fp32 or 8-bit weights, fp32 arithmetic.
#pragma once

#include <memory>
#include <vector>

namespace draftwire {

enum class WeightType { kBFloat16, kFloat32, kInt8 };

class Linear {
 public:
  // Copies `weight` [outputs, inputs] and `bias` and `scales` [outputs], which may be null.
  // A scale multiplies all the weights of its output.
  Linear(const void* weight, WeightType type, const float* bias, const float* scales, int outputs,
         int inputs);

  // out [rows, outputs] = x [rows, inputs] times the weights.
  // Each output is one sum in input order, so a row's bits do not depend on the other rows.
  void apply(const float* x, int rows, float* out) const;

  // Writes one row of the weights, which lets a tied embedding share them.
  void read_row(int output, float* out) const;

  const int outputs, inputs;

 private:
  const WeightType type_;
  std::shared_ptr<void> panels_;
  std::vector<float> bias_, scales_;
};

}  // namespace draftwire
