// Python bindings of norms and activations.
#include <nanobind/stl/optional.h>

#include <optional>

#include "bindings.h"
#include "elementwise.h"

namespace draftwire {
namespace {

using namespace nb::literals;
using Vector = Array<const float, 1>;
using Input = Array<const float, 2>;
using Output = Array<float, 2>;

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
