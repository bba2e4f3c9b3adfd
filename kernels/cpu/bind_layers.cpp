// Python bindings of the model's kernels.
#include <nanobind/stl/optional.h>

#include <optional>

#include "bindings.h"
#include "decoder_layer.h"

namespace draftwire {
namespace {

using namespace nb::literals;
using Vector = Array<const float, 1>;
using Input = Array<const float, 2>;
using Output = Array<float, 2>;
using KvPages = Array<float, 4>;

template <class Stored, WeightType Type>
void make_linear(Linear* self, const Array<const Stored, 2>& weight,
                 const std::optional<Vector>& bias) {
  require(weight.size() > 0, "the weight is empty");
  require(!bias || bias->size() == weight.shape(0), "the bias must have one value per output");
  new (self)
      Linear(weight.data(), Type, bias ? bias->data() : nullptr, weight.shape(0), weight.shape(1));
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

void make_layout(Layout* self, const Array<const int, 1>& row_starts,
                 const Array<const int, 2>& page_tables, const Array<const int, 1>& positions,
                 const Array<const int, 2>& tails) {
  Layout layout{copy_of(row_starts), copy_of(page_tables),      copy_of(positions),
                copy_of(tails),      int(page_tables.shape(1)), int(tails.shape(1))};
  layout.validate();
  new (self) Layout(std::move(layout));
}

Pages checked_pages(const KvPages& keys, const KvPages& values, const Layout& layout,
                    const AttentionShape& shape, size_t qkv_width, size_t out_width) {
  const size_t pages = keys.shape(0), kv_heads = keys.shape(1), head_dim = keys.shape(2);
  require(keys.shape(3) == kPageSize && has_shape(values, {pages, kv_heads, kPageSize, head_dim}),
          "keys and values must be [pages, kv_heads, head_dim, 16] and [pages, kv_heads, 16, "
          "head_dim]");
  require(size_t(layout.pages_needed) <= pages, "a page number is beyond the cache");
  require(keys.size() > 0 && shape.heads > 0 && shape.heads % kv_heads == 0,
          "heads must be a multiple of kv_heads");
  require(shape.scale > 0 && shape.window >= 0,
          "the scale must be positive, and the window not negative");
  require(
      qkv_width == (shape.heads + 2 * kv_heads) * head_dim && out_width == shape.heads * head_dim,
      "the rows' widths do not fit the heads");
  return {keys.data(), values.data(), int(kv_heads), int(head_dim)};
}

void apply_attention(const Input& qkv, const Layout& layout, const KvPages& keys,
                     const KvPages& values, int heads, float scale, int window, const Output& out) {
  require(int(qkv.shape(0)) == layout.rows() && out.shape(0) == qkv.shape(0),
          "the rows do not fit the layout");
  const AttentionShape shape{heads, scale, window};
  const Pages pages = checked_pages(keys, values, layout, shape, qkv.shape(1), out.shape(1));
  attend(qkv.data(), layout, pages, shape, out.data());
}

void apply_rms_norm(const Input& x, const Vector& weight, float epsilon, const Output& out) {
  require(weight.size() == x.shape(1) && has_shape(out, {x.shape(0), x.shape(1)}),
          "x, the weight and out must have one width");
  rms_norm(x.data(), weight.data(), epsilon, x.shape(0), x.shape(1), out.data());
}

void apply_gated_silu(const Input& x, const Output& out) {
  require(has_shape(x, {out.shape(0), 2 * out.shape(1)}), "x must be twice as wide as out");
  gated_silu(x.data(), out.shape(0), out.shape(1), out.data());
}

void make_layer(DecoderLayer* self, const Vector& attention_norm, const Vector& mlp_norm,
                float epsilon, const Linear& qkv, const Linear& output, const Linear& gate_up,
                const Linear& down, int heads, float scale) {
  for (const int width : {int(attention_norm.size()), int(mlp_norm.size()), output.outputs,
                          gate_up.inputs, down.outputs}) {
    require(width == qkv.inputs, "the parts of the layer differ in width");
  }
  require(gate_up.outputs == 2 * down.inputs, "gate_up must be twice as wide as the input of down");
  new (self) DecoderLayer{
      copy_of(attention_norm),     copy_of(mlp_norm), epsilon, qkv, output, gate_up, down,
      {heads, scale, /*window=*/0}};
}

void apply_layer(const DecoderLayer& layer, const Output& hidden, const Input& cos,
                 const Input& sin, const Layout& layout, const KvPages& keys,
                 const KvPages& values) {
  const Pages pages =
      checked_pages(keys, values, layout, layer.shape, layer.qkv.outputs, layer.output.inputs);
  const size_t rows = layout.rows(), head_dim = pages.head_dim;
  require(has_shape(hidden, {rows, size_t(layer.qkv.inputs)}), "hidden must be [rows, width]");
  require(has_shape(cos, {rows, head_dim}) && has_shape(sin, {rows, head_dim}),
          "cos and sin must be [rows, head_dim]");
  layer.apply(hidden.data(), cos.data(), sin.data(), layout, pages);
}

}  // namespace

// Arrays that are written refuse conversion, which would write to a temporary copy.
void bind_layers(nb::module_& module) {
  const auto out = "out"_a.noconvert(), keys = "keys"_a.noconvert(),
             values = "values"_a.noconvert();
  nb::class_<Linear>(module, "Linear")
      .def("__init__", make_linear<uint16_t, WeightType::kBFloat16>, "weight"_a.noconvert(),
           "bias"_a.none(), WithoutGil())
      .def("__init__", make_linear<float, WeightType::kFloat32>, "weight"_a.noconvert(),
           "bias"_a.none(), WithoutGil())
      .def("apply", apply_linear, "x"_a, out, WithoutGil())
      .def("read_rows", read_rows, "indices"_a, out, WithoutGil());
  nb::class_<Layout>(module, "Layout").def("__init__", make_layout);
  nb::class_<DecoderLayer>(module, "DecoderLayer")
      .def("__init__", make_layer)
      .def("apply", apply_layer, "hidden"_a.noconvert(), "cos"_a, "sin"_a, "layout"_a, keys, values,
           WithoutGil());
  module.def("attend", apply_attention, "qkv"_a, "layout"_a, keys, values, "heads"_a, "scale"_a,
             "window"_a, out, WithoutGil());
  module.def("rms_norm", apply_rms_norm, "x"_a, "weight"_a, "epsilon"_a, out, WithoutGil());
  module.def("gated_silu", apply_gated_silu, "x"_a, out, WithoutGil());
}

}  // namespace draftwire
