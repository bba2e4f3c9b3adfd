// Matrices of floating-point numbers, which are multiplied in fp32.
#pragma once

#include "linear.h"

namespace draftwire {

enum class WeightType { kBFloat16, kFloat16, kFloat32 };

// Copies `weight` [outputs, inputs].
std::shared_ptr<const Matrix> dense_matrix(const void* weight, WeightType type, int outputs,
                                           int inputs, std::vector<float> bias);

}  // namespace draftwire
