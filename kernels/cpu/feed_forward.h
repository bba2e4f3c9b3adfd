// The second half of a decoder layer: one MLP, or a mixture of them.
#pragma once

#include <optional>
#include <vector>

#include "elementwise.h"
#include "linear.h"

namespace draftwire {

class FeedForward {
 public:
  virtual ~FeedForward() = default;
  virtual int width() const = 0;

  // x and out are [rows, width], and must not overlap. A row's bits depend on no other row.
  virtual void apply(const float* x, int rows, float* out) const = 0;
};

class Mlp final : public FeedForward {
 public:
  // It is gated if `up` gives twice what `down` takes: the gate first, then what that multiplies.
  Mlp(const Linear& up, const Linear& down, Activation activation);

  int width() const override { return up_.inputs; }
  void apply(const float* x, int rows, float* out) const override;

 private:
  Linear up_, down_;
  Activation activation_;
};

// See Grouping in draftwire/models/blueprint.py.
struct Grouping {
  std::vector<float> bias;
  int groups, kept;
  float scale;
};

// Each row goes to the `top_k` experts that rank highest, the first of equals. See Mixture in
// draftwire/models/blueprint.py.
class Mixture final : public FeedForward {
 public:
  Mixture(const Linear& router, const std::vector<const Mlp*>& experts, int top_k, bool renormalise,
          std::optional<Grouping> grouping, const Mlp* shared);

  int width() const override { return router_.inputs; }
  void apply(const float* x, int rows, float* out) const override;

 private:
  struct Member {
    size_t row;
    float share;
  };

  // The rows that each expert gets.
  std::vector<std::vector<Member>> route(const float* x, int rows) const;

  Linear router_;
  std::vector<Mlp> experts_;
  int top_k_;
  bool renormalise_;
  std::optional<Grouping> grouping_;
  std::optional<Mlp> shared_;
};

}  // namespace draftwire
