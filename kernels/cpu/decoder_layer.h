// A whole Llama-shaped decoder layer in one call. A small draft model's kernels take tens of
// microseconds each, so that Python between them would cost as much as they do.
#pragma once

#include <algorithm>
#include <vector>

#include "attention.h"
#include "elementwise.h"
#include "linear.h"

namespace draftwire {

struct DecoderLayer {
  std::vector<float> attention_norm, mlp_norm;
  float epsilon;
  Linear qkv, output, gate_up, down;
  AttentionShape shape;

  // Updates `hidden` [rows, width] in place. cos and sin are [rows, head_dim].
  void apply(float* hidden, const float* cos, const float* sin, const Layout& layout,
             const Pages& pages) const {
    const int rows = layout.rows(), width = qkv.inputs;
    thread_local std::vector<float> scratch;
    const size_t half = size_t(rows) * std::max({width, qkv.outputs, gate_up.outputs});
    if (scratch.size() < 2 * half) scratch.resize(2 * half);
    float *in = scratch.data(), *projected = in + half;

    rms_norm(hidden, attention_norm.data(), epsilon, rows, width, in);
    qkv.apply(in, rows, projected);
    rotate(projected, rows, qkv.outputs, shape.heads + pages.kv_heads, pages.head_dim, cos, sin);
    attend(projected, layout, pages, shape, in);
    output.apply(in, rows, hidden, /*accumulate=*/true);

    rms_norm(hidden, mlp_norm.data(), epsilon, rows, width, in);
    gate_up.apply(in, rows, projected);
    gated_silu(projected, rows, down.inputs, in);
    down.apply(in, rows, hidden, /*accumulate=*/true);
  }
};

}  // namespace draftwire
