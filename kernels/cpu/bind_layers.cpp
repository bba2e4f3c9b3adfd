// Python bindings of the kernels that take each row alone.
#include <nanobind/stl/optional.h>

#include <optional>

#include "bindings.h"
#include "elementwise.h"
#include "linear.h"

namespace draftwire {
namespace {

using namespace nb::literals;
using Vector = Array<const float, 1>;
using Input = Array<const float, 2>;
using Output = Array<float, 2>;

template <class Stored, WeightType Type>
void make_linear(Linear* self, const Array<const Stored, 2>& weight,
                 const std::optional<Vector>& bias, const std::optional<Vector>& scales) {
  require(weight.size() > 0, "the weight is empty");
  require(!scales || scales->size() == weight.shape(0), "there must be one scale per output");
  require(!bias || bias->size() == weight.shape(0), "the bias must have one value per output");
  new (self) Linear(weight.data(), Type, bias ? bias->data() : nullptr,
                    scales ? scales->data() : nullptr, weight.shape(0), weight.shape(1));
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

void make_norm(Norm* self, const Vector& weight, const std::optional<Vector>& bias, float epsilon) {
  require(weight.size() > 0 && (!bias || bias->size() == weight.size()),
          "the weight and the bias must have one width");
  new (self) Norm{copy_of(weight), bias ? copy_of(*bias) : std::vector<float>{}, epsilon};
}

void apply_norm(const Norm& norm, const Input& x, const Output& out) {
  require(int(x.shape(1)) == norm.width() && has_shape(out, {x.shape(0), x.shape(1)}),
          "x, the weights and out must have one width");
  norm.apply(x.data(), x.shape(0), out.data());
}

void apply_activation(Activation activation, const Input& x, const Output& out) {
  const bool gated = x.shape(1) != out.shape(1);
  require(has_shape(x, {out.shape(0), (gated ? 2 : 1) * out.shape(1)}),
          "x must be as wide as out, or twice as wide");
  activate(activation, gated, x.data(), out.shape(0), out.shape(1), out.data());
}

}  // namespace

// Arrays that are written refuse conversion, which would write to a temporary copy.
void bind_layers(nb::module_& module) {
  const auto out = "out"_a.noconvert();
  nb::class_<Linear>(module, "Linear")
      .def("__init__", make_linear<uint16_t, WeightType::kBFloat16>, "weight"_a.noconvert(),
           "bias"_a.none(), "scales"_a = nb::none(), WithoutGil())
      .def("__init__", make_linear<float, WeightType::kFloat32>, "weight"_a.noconvert(),
           "bias"_a.none(), "scales"_a = nb::none(), WithoutGil())
      .def("__init__", make_linear<int8_t, WeightType::kInt8>, "weight"_a.noconvert(),
           "bias"_a.none(), "scales"_a, WithoutGil())
      .def("apply", apply_linear, "x"_a, out, WithoutGil())
      .def("read_rows", read_rows, "indices"_a, out, WithoutGil());
  nb::class_<Norm>(module, "Norm")
      .def("__init__", make_norm, "weight"_a, "bias"_a.none(), "epsilon"_a)
      .def("apply", apply_norm, "x"_a, out, WithoutGil());
  nb::enum_<Activation>(module, "Activation")
      .value("SILU", Activation::kSilu)
      .value("GELU", Activation::kGelu)
      .value("GELU_TANH", Activation::kGeluTanh);
  module.def("activate", apply_activation, "activation"_a, "x"_a, out, WithoutGil());
}

}  // namespace draftwire
