// One row of logits to a distribution, and a draw from it. The vocabulary is never sorted.
//
// The code is written against a Block: a team of threads that all run it together.
//   block.each(n, f)   calls f(i) for every i below n; its writes are then visible to the team
//   block.sum(n, f)    the sum of f(i), as a double, given to every thread
//   block.count(n, f)  how many f(i) are true
//   block.max(n, f)    the largest of the integers f(i)
// Control flow depends only on those results, so the threads of a block never diverge.
#pragma once

#include "math.h"
#include "random.h"

namespace draftwire {

// Mirrored by SETTINGS in draftwire/ops/sampling.py.
struct Settings {
  u64 key;            // the request's seed, or a random number if it has none
  float temperature;  // 0 is greedy
  float top_p;
  float min_p;
  int top_k;         // 0 is off
  int position;      // of the token that the (first) row predicts
  int shared_noise;  // 1 for greedy and seeded requests, 0 for rejection sampling
};

constexpr int kNoToken = -1;  // the row has no distribution: it holds NaN or +inf, or only -inf

// The last word of a Philox counter, which keeps the two uses of one key apart.
enum Purpose : u32 { kNoise = 0, kAcceptance = 1 };

// The first index of the largest value.
template <class Block>
PORTABLE int argmax(Block& block, const float* values, int n) {
  const int top = block.max(n, [=](int i) { return rank_of(values[i]); });
  if (top >= kInfinityRank || top == -kInfinityRank) return kNoToken;
  return n - block.max(n, [=](int i) { return rank_of(values[i]) == top ? n - i : 0; });
}

// The highest rank in [low, high] at which `enough` holds. It must hold at `low`.
template <class Enough>
PORTABLE int highest_rank(int low, int high, Enough enough) {
  while (low < high) {
    const int middle = low + int((u32(high) - u32(low) + 1) / 2);
    if (enough(middle))
      low = middle;
    else
      high = middle - 1;
  }
  return low;
}

template <class Block>
PORTABLE double total_of(Block& block, const float* weights, int vocab) {
  return block.sum(vocab, [=](int t) { return weights[t]; });
}

// Writes weights proportional to the probabilities after temperature, top-k, top-p and min-p,
// in that order. Tokens that tie at a cut are all kept. False if the row has no distribution.
template <class Block>
PORTABLE bool weigh(Block& block, const float* logits, int vocab, const Settings& settings,
                    float* weights) {
  const int best = argmax(block, logits, vocab);
  if (best == kNoToken) return false;
  if (settings.temperature == 0) {
    block.each(vocab, [=](int t) { weights[t] = t == best ? 1.0f : 0.0f; });
    return true;
  }
  const float top = logits[best], temperature = settings.temperature, min_p = settings.min_p;
  block.each(vocab, [=](int t) { weights[t] = exp_nonpositive((logits[t] - top) / temperature); });

  // Cuts are made on logits, because distinct logits can round to one weight.
  int cut = -kInfinityRank;
  if (settings.top_k > 0 && settings.top_k < vocab) {
    cut = highest_rank(cut, rank_of(top), [&](int rank) {
      const float floor = value_of(rank);
      return block.count(vocab, [=](int t) { return logits[t] >= floor; }) >= settings.top_k;
    });
  }
  if (settings.top_p < 1) {
    const auto mass_from = [&](int rank) {
      const float floor = value_of(rank);
      return block.sum(vocab, [=](int t) { return weights[t] * float(logits[t] >= floor); });
    };
    const double wanted = settings.top_p * mass_from(cut);
    cut = highest_rank(cut, rank_of(top), [&](int rank) { return mass_from(rank) >= wanted; });
  }
  const float floor = value_of(cut);
  block.each(vocab,
             [=](int t) { weights[t] *= float((logits[t] >= floor) & (weights[t] >= min_p)); });
  return true;
}

// Divides each weight by its token's exponential variate. In logarithms that adds Gumbel noise,
// so the largest result is a draw from the distribution.
template <class Block>
PORTABLE void add_noise(Block& block, float* weights, int vocab, u64 key, int position) {
  // The counter's third word is the sample index, 0 for a request with one sample.
  const auto words = [=](int group) {
    return philox(key, {{u32(group), u32(position), 0, kNoise}});
  };
  block.each(vocab / 4, [=](int group) {
    const Words four = words(group);
    for (int i = 0; i < 4; ++i) weights[4 * group + i] /= exponential(four.at[i]);
  });
  block.each(vocab % 4,
             [=](int i) { weights[vocab / 4 * 4 + i] /= exponential(words(vocab / 4).at[i]); });
}

// Draws a token, and spoils the weights.
template <class Block>
PORTABLE int draw(Block& block, float* weights, int vocab, u64 key, int position) {
  add_noise(block, weights, vocab, key, position);
  return argmax(block, weights, vocab);
}

// Writes a row's probabilities, divided by the noise if that is shared. A row with none is all
// zeros.
template <class Block>
PORTABLE void probabilities(Block& block, const float* logits, int vocab, const Settings& settings,
                            float* out) {
  if (!weigh(block, logits, vocab, settings, out)) {
    block.each(vocab, [=](int t) { out[t] = 0; });
    return;
  }
  const float scale = float(1 / total_of(block, out, vocab));
  block.each(vocab, [=](int t) { out[t] *= scale; });
  if (settings.shared_noise) add_noise(block, out, vocab, settings.key, settings.position);
}

}  // namespace draftwire
