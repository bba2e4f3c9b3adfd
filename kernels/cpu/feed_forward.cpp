// An expert takes all its rows in one product, so its weights are read once a pass, or not at all.
#include "feed_forward.h"

#include <algorithm>
#include <numeric>

#include "require.h"
#include "scratch.h"

namespace draftwire {

Mlp::Mlp(const Linear& up, const Linear& down, Activation activation)
    : up_(up), down_(down), activation_(activation) {
  require(up.inputs == down.outputs && (up.outputs == down.inputs || up.outputs == 2 * down.inputs),
          "up and down do not fit each other");
}

void Mlp::apply(const float* x, int rows, float* out) const {
  thread_local Scratch projections, activations;
  float *projected = projections.rows(rows, up_.outputs),
        *active = activations.rows(rows, down_.inputs);
  up_.apply(x, rows, projected);
  activate(activation_, up_.outputs != down_.inputs, projected, rows, down_.inputs, active);
  down_.apply(active, rows, out);
}

Mixture::Mixture(const Linear& router, const std::vector<const Mlp*>& experts, int top_k,
                 bool renormalise)
    : router_(router), top_k_(top_k), renormalise_(renormalise) {
  require(int(experts.size()) == router.outputs, "the router must score each expert");
  require(top_k > 0 && top_k <= router.outputs, "top_k must be from 1 to the number of experts");
  for (const Mlp* expert : experts) {
    require(expert && expert->width() == router.inputs, "the experts differ in width");
    experts_.push_back(*expert);
  }
}

std::vector<std::vector<Mixture::Member>> Mixture::route(const float* x, int rows) const {
  const int count = router_.outputs;
  thread_local Scratch scratch;
  float* scores = scratch.rows(rows, count);
  router_.apply(x, rows, scores);

  std::vector<std::vector<Member>> members(count);
  std::vector<int> order(count);
  for (int row = 0; row < rows; ++row, scores += count) {
    std::iota(order.begin(), order.end(), 0);
    // Ranks order NaN too, which then spoils its own row and no other.
    std::partial_sort(order.begin(), order.begin() + top_k_, order.end(), [=](int a, int b) {
      return std::pair(rank_of(scores[a]), b) > std::pair(rank_of(scores[b]), a);
    });
    const auto weight = [&](int i) { return exp_nonpositive(scores[order[i]] - scores[order[0]]); };
    double total = 0;
    for (int i = 0; i < (renormalise_ ? top_k_ : count); ++i) total += weight(i);
    for (int i = 0; i < top_k_; ++i)
      members[order[i]].push_back({size_t(row), float(weight(i) / total)});
  }
  return members;
}

// A row's sum runs in the order of the experts, whichever other rows they have.
void Mixture::apply(const float* x, int rows, float* out) const {
  const size_t columns = width();
  thread_local Scratch inputs, outputs;
  float *gathered = inputs.rows(rows, columns), *results = outputs.rows(rows, columns);
  const auto members = route(x, rows);
  std::fill_n(out, rows * columns, 0.0f);
  for (size_t expert = 0; expert < experts_.size(); ++expert) {
    const std::vector<Member>& own = members[expert];
    if (own.empty()) continue;
    for (size_t i = 0; i < own.size(); ++i)
      std::copy_n(x + own[i].row * columns, columns, gathered + i * columns);
    experts_[expert].apply(gathered, own.size(), results);
    for (size_t i = 0; i < own.size(); ++i) {
      const auto [row, share] = own[i];
      for (size_t j = 0; j < columns; ++j)
        out[row * columns + j] += share * results[i * columns + j];
    }
  }
}

}  // namespace draftwire
