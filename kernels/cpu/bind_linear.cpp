// Python bindings of the linear layer, and of the matrices that it is made from.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>

#include "bindings.h"
#include "dense.h"
#include "quantised.h"

namespace draftwire {
namespace {

using namespace nb::literals;
using Bias = std::optional<Array<const float, 1>>;
using Input = Array<const float, 2>;
using Output = Array<float, 2>;
using Bytes = Array<const uint8_t, 2>;  // rows of numbers whose type is given apart
using Factors = std::vector<std::tuple<Bytes, FactorType, int>>;

std::vector<float> checked_bias(const Bias& bias, const Bytes& weight) {
  require(weight.size() > 0, "the weight is empty");
  require(!bias || bias->size() == weight.shape(0), "the bias must have one value per output");
  return bias ? copy_of(*bias) : std::vector<float>{};
}

Linear make_dense(const Bytes& weight, WeightType type, const Bias& bias) {
  const int inputs = weight.shape(1) / (type == WeightType::kFloat32 ? 4 : 2);
  return Linear(
      {dense_matrix(weight.data(), type, weight.shape(0), inputs, checked_bias(bias, weight))});
}

std::vector<Factor> checked_factors(const Factors& given, const Bytes& codes) {
  std::vector<Factor> factors;
  for (const auto& [values, type, width] : given) {
    require(width > 0 && has_shape(values, {codes.shape(0),
                                            (codes.shape(1) + width - 1) / width * size_of(type)}),
            "a factor must have one value for each output and each run of inputs");
    factors.push_back({values.data(), type, width});
  }
  return factors;
}

Linear make_quantised(const Coding& coding, const Bytes& codes, const Factors& scales,
                      const Factors& offsets, const std::vector<int>& order, const Bias& bias,
                      bool plain) {
  const int outputs = codes.shape(0), inputs = codes.shape(1);
  require(
      order.empty() || (int(order.size()) == inputs &&
                        std::ranges::all_of(order, [&](int k) { return k >= 0 && k < inputs; })),
      "the order must name an input for each column");
  const QuantisedWeights weights{coding,
                                 codes.data(),
                                 outputs,
                                 inputs,
                                 checked_factors(scales, codes),
                                 checked_factors(offsets, codes),
                                 order};
  return Linear({quantised_matrix(weights, checked_bias(bias, codes), plain)});
}

Linear join(const std::vector<Linear>& linears) {
  require(!linears.empty(), "there is nothing to join");
  Linear::Parts parts;
  for (const Linear& linear : linears) {
    require(linear.inputs == linears[0].inputs, "the parts must have the same inputs");
    parts.insert(parts.end(), linear.parts.begin(), linear.parts.end());
  }
  return Linear(parts);
}

void apply_linear(const Linear& linear, const Input& x, const Output& out) {
  require(int(x.shape(1)) == linear.inputs, "x must be [rows, inputs]");
  require(has_shape(out, {x.shape(0), size_t(linear.outputs)}), "out must be [rows, outputs]");
  linear.apply(x.data(), x.shape(0), out.data());
}

void read_rows(const Linear& linear, const Array<const int64_t, 1>& indices, const Output& out) {
  require(has_shape(out, {indices.size(), size_t(linear.inputs)}), "out must be [rows, inputs]");
  for (size_t i = 0; i < indices.size(); ++i) {
    require(indices(i) >= 0 && indices(i) < linear.outputs, "a row index is out of range");
    linear.read_row(indices(i), &out(i, 0));
  }
}

}  // namespace

// Arrays that are written refuse conversion, which would write to a temporary copy.
void bind_linear(nb::module_& module) {
  const auto out = "out"_a.noconvert();
  nb::enum_<WeightType>(module, "WeightType")
      .value("bfloat16", WeightType::kBFloat16)
      .value("float16", WeightType::kFloat16)
      .value("float32", WeightType::kFloat32);
  nb::enum_<FactorType>(module, "FactorType")
      .value("int8", FactorType::kInt8)
      .value("float8_e8m0fnu", FactorType::kExponent)
      .value("float16", FactorType::kFloat16)
      .value("bfloat16", FactorType::kBFloat16)
      .value("float32", FactorType::kFloat32);
  nb::class_<Coding>(module, "Coding").def(nb::init<int, int, std::vector<int8_t>, float, bool>());
  nb::class_<Linear>(module, "Linear")
      .def_ro("outputs", &Linear::outputs)
      .def_ro("inputs", &Linear::inputs)
      .def("apply", apply_linear, "x"_a, out, WithoutGil())
      .def("read_rows", read_rows, "indices"_a, out, WithoutGil());
  module.def("dense", make_dense, "weight"_a.noconvert(), "type"_a, "bias"_a.none(), WithoutGil());
  module.def("quantised", make_quantised, "coding"_a, "codes"_a.noconvert(), "scales"_a,
             "offsets"_a, "order"_a, "bias"_a.none(), "plain"_a = false, WithoutGil());
  module.def("join", join);
}

}  // namespace draftwire
