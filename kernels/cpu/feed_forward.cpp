// An expert takes all its rows in one product, so its weights are read once a pass, or not at all.
#include "feed_forward.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "require.h"
#include "scratch.h"

namespace draftwire {
namespace {

// All the indices, with those of the `wanted` highest values first, and the first of equals first.
std::vector<int> best_first(const float* values, int count, int wanted) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  // Ranks order NaN too, which then spoils its own row and no other.
  std::partial_sort(order.begin(), order.begin() + wanted, order.end(), [=](int a, int b) {
    return std::pair(rank_of(values[a]), b) > std::pair(rank_of(values[b]), a);
  });
  return order;
}

// Turns one row's logits into scores, and writes what its experts are picked by.
void rank_in_groups(const Grouping& grouping, float* scores, float* ranking) {
  const int count = grouping.bias.size(), size = count / grouping.groups;
  for (int i = 0; i < count; ++i) {
    const float decay = exp_nonpositive(-std::fabs(scores[i]));
    scores[i] = (scores[i] < 0 ? decay : 1.0f) / (1 + decay);
    ranking[i] = scores[i] + grouping.bias[i];
  }
  std::vector<float> sums;
  for (const float* own = ranking; own < ranking + count; own += size) {
    const std::vector<int> best = best_first(own, size, 2);
    sums.push_back(own[best[0]] + own[best[1]]);
  }
  const std::vector<int> groups = best_first(sums.data(), grouping.groups, grouping.kept);
  for (int i = grouping.kept; i < grouping.groups; ++i)
    std::fill_n(ranking + groups[i] * size, size, -INFINITY);
}

}  // namespace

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
                 bool renormalise, std::optional<Grouping> grouping, const Mlp* shared)
    : router_(router), top_k_(top_k), renormalise_(renormalise), grouping_(std::move(grouping)) {
  require(int(experts.size()) == router.outputs, "the router must score each expert");
  require(top_k > 0 && top_k <= router.outputs, "top_k must be from 1 to the number of experts");
  for (const Mlp* expert : experts) {
    require(expert && expert->width() == router.inputs, "the experts differ in width");
    experts_.push_back(*expert);
  }
  if (shared) shared_.emplace(*shared);
  require(!shared || shared->width() == router.inputs, "the shared expert differs in width");
  if (!grouping_) return;
  const auto& [bias, groups, kept, scale] = *grouping_;
  require(bias.size() == experts.size() && kept > 0 && kept <= groups &&
              router.outputs % groups == 0 && router.outputs >= 2 * groups,
          "the groups do not fit the experts");
}

std::vector<std::vector<Mixture::Member>> Mixture::route(const float* x, int rows) const {
  const int count = router_.outputs;
  thread_local Scratch scratch;
  float* scores = scratch.rows(rows, count);
  router_.apply(x, rows, scores);

  std::vector<std::vector<Member>> members(count);
  std::vector<float> ranking(count);
  for (int row = 0; row < rows; ++row, scores += count) {
    if (grouping_)
      rank_in_groups(*grouping_, scores, ranking.data());
    else
      std::copy_n(scores, count, ranking.data());
    const std::vector<int> order = best_first(ranking.data(), count, top_k_);
    const auto weight = [&](int i) {
      return grouping_ ? scores[order[i]] : exp_nonpositive(scores[order[i]] - scores[order[0]]);
    };
    const int summed = renormalise_ ? top_k_ : grouping_ ? 0 : count;
    double total = summed ? 1e-20 : 1;
    for (int i = 0; i < summed; ++i) total += weight(i);
    if (grouping_) total /= grouping_->scale;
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
  if (shared_)
    shared_->apply(x, rows, out);
  else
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
