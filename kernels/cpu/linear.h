// The linear layer: matrices of any format, whose outputs lie side by side.
#pragma once

#include <memory>
#include <vector>

namespace draftwire {

// Weights [outputs, inputs] in a layout of its own, and a bias that may be empty.
class Matrix {
 public:
  Matrix(int outputs, int inputs, std::vector<float> bias)
      : outputs(outputs), inputs(inputs), bias_(std::move(bias)) {}
  virtual ~Matrix() = default;

  // Multiplies x [rows, inputs]. The rows of `out` lie `stride` apart.
  // Each output is summed in input order, so a row's bits do not depend on the other rows.
  virtual void apply(const float* x, int rows, float* out, int stride) const = 0;

  // Writes one row of the weights, which lets a tied embedding share them.
  virtual void read_row(int output, float* out) const = 0;

  const int outputs, inputs;

 protected:
  const float* bias() const { return bias_.empty() ? nullptr : bias_.data(); }

 private:
  const std::vector<float> bias_;
};

// A fused product has several parts if a checkpoint stores them in different formats.
class Linear {
 public:
  using Parts = std::vector<std::shared_ptr<const Matrix>>;

  explicit Linear(Parts all) : parts(std::move(all)), inputs(parts[0]->inputs) {
    for (const auto& part : parts) outputs += part->outputs;
  }

  // out [rows, outputs] = x [rows, inputs] times the weights.
  void apply(const float* x, int rows, float* out) const {
    for (const auto& part : parts) {
      part->apply(x, rows, out, outputs);
      out += part->outputs;
    }
  }

  void read_row(int output, float* out) const {
    for (const auto& part : parts) {
      if (output < part->outputs) return part->read_row(output, out);
      output -= part->outputs;
    }
  }

  Parts parts;
  int inputs, outputs = 0;
};

}  // namespace draftwire
