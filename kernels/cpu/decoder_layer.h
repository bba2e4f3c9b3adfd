// A whole decoder layer of any family in one call. A small draft model's kernels take tens of
// microseconds each, so that Python between them would cost as much as they do.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>

#include "attention.h"
#include "feed_forward.h"
#include "scratch.h"

namespace draftwire {

// See Layer in draftwire/models/blueprint.py.
struct DecoderLayer {
  Norm attention_norm;
  Linear qkv;
  std::optional<Norm> query_norm, key_norm;
  AttentionShape shape;
  Linear output;
  std::optional<Norm> attention_out_norm;
  Norm mlp_norm;
  std::shared_ptr<FeedForward> mlp;
  std::optional<Norm> mlp_out_norm;

  // Updates `hidden` [rows, width] in place. If this is one rank's shard of the layer, `add_up`
  // turns its share of each half's output into the whole.
  void apply(float* hidden, Angles angles, const Layout& layout, const Pages& pages,
             const std::function<void(float*)>& add_up) const {
    const int rows = layout.rows(), width = qkv.inputs, stride = qkv.outputs;
    thread_local Scratch inputs, outputs;
    float *in = inputs.rows(rows, std::max(width, stride)),
          *out = outputs.rows(rows, std::max(width, stride));
    const auto add_out = [&](const std::optional<Norm>& norm) {
      if (add_up) add_up(out);
      if (norm) norm->apply(out, rows, out);
      add(out, rows, width, hidden);
    };

    attention_norm.apply(hidden, rows, in);
    qkv.apply(in, rows, out);
    if (query_norm) query_norm->apply_to_heads(out, rows, stride, shape.heads);
    if (key_norm) key_norm->apply_to_heads(out + output.inputs, rows, stride, pages.kv_heads);
    if (angles.turned)
      rotate(out, rows, stride, shape.heads + pages.kv_heads, pages.head_dim, angles);
    attend(out, layout, pages, shape, in);
    output.apply(in, rows, out);
    add_out(attention_out_norm);

    mlp_norm.apply(hidden, rows, in);
    mlp->apply(in, rows, out);
    add_out(mlp_out_norm);
  }
};

}  // namespace draftwire
