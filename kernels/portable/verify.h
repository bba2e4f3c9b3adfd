// Walks one token tree by either acceptance rule. docs/exactness.md states the rules.
//
// Only the rows on the walked path are turned into probabilities.
#pragma once

#include "distribution.h"

namespace draftwire {

// Row 0 is the root, the last committed token. Parents precede their children, and siblings
// stand in the order in which they were drawn.
struct Tree {
  int rows;
  const float* logits;         // [rows, vocab], the target's
  const int* parents;          // [rows]
  const int* tokens;           // [rows]
  const int* drawn;            // [rows], 1 if drawn from the parent's proposal, 0 if chosen
  const int* proposal_starts;  // [rows + 1], into the next two arrays
  const int* proposal_tokens;
  const float* draft_probs;
};

// What happens at one row: the walk descends to `child`, or ends with `token` if that is 0.
struct Move {
  int child;
  int token;
};

struct Outcome {
  int last_row;  // of the accepted path
  int token;     // the target's own token after it, or kNoToken
};

template <class Block>
PORTABLE Move by_shared_noise(Block& block, const Tree& tree, int row, int position, int vocab,
                              const Settings& settings, float* weights) {
  const float* logits = tree.logits + u64(row) * vocab;
  int token = kNoToken;
  if (settings.temperature == 0) {
    token = argmax(block, logits, vocab);
  } else if (weigh(block, logits, vocab, settings, weights)) {
    token = draw(block, weights, vocab, settings.key, position);
  }
  for (int child = row + 1; child < tree.rows; ++child) {
    if (tree.parents[child] == row && tree.tokens[child] == token) return {child, token};
  }
  return {0, token};
}

// Whether a sibling before `child` holds `token`, which has therefore left the proposal.
PORTABLE bool taken(const Tree& tree, int child, int token) {
  for (int other = tree.parents[child] + 1; other < child; ++other) {
    if (tree.parents[other] == tree.parents[child] && tree.tokens[other] == token) return true;
  }
  return false;
}

template <class Block>
PORTABLE Move by_rejection(Block& block, const Tree& tree, int row, int position, int vocab,
                           const Settings& settings, float* residual) {
  const float* logits = tree.logits + u64(row) * vocab;
  if (!weigh(block, logits, vocab, settings, residual)) return {0, kNoToken};
  const int start = tree.proposal_starts[row], size = tree.proposal_starts[row + 1] - start;
  const int* proposed = tree.proposal_tokens + start;
  double total = total_of(block, residual, vocab);  // the residual is left unnormalised

  for (int child = row + 1; child < tree.rows; ++child) {
    if (tree.parents[child] != row) continue;
    const int token = tree.tokens[child];
    const auto left = [&](int i) {
      return taken(tree, child, proposed[i]) ? 0.0f : tree.draft_probs[start + i];
    };
    double mass = 1, draft_prob = 1;
    if (tree.drawn[child]) {
      mass = block.sum(size, left);
      draft_prob =
          block.sum(size, [&](int i) { return proposed[i] == token ? left(i) : 0.0f; }) / mass;
    }
    // Read through a reduction, so that no thread rewrites the residual before all have read it.
    const double target_prob = block.sum(1, [&](int) { return residual[token]; }) / total;
    const Words words = philox(settings.key, {{u32(child), u32(position), 0, kAcceptance}});
    if (uniform(words.at[0]) * draft_prob < target_prob) return {child, token};

    if (tree.drawn[child]) {
      block.each(size, [&](int i) {
        const double rest = residual[proposed[i]] - total * left(i) / mass;
        residual[proposed[i]] = rest > 0 ? float(rest) : 0.0f;
      });
    } else {
      block.each(1, [&](int) { residual[token] = 0; });
    }
    total = total_of(block, residual, vocab);
    if (total == 0) {  // only rounding can empty it: draw from the target's own distribution
      weigh(block, logits, vocab, settings, residual);
      break;
    }
  }
  return {0, draw(block, residual, vocab, settings.key, position)};
}

// `scratch` holds `vocab` floats.
template <class Block>
PORTABLE Outcome verify(Block& block, const Tree& tree, int vocab, const Settings& settings,
                        float* scratch) {
  for (int row = 0, position = settings.position;; ++position) {
    const Move move = settings.shared_noise
                          ? by_shared_noise(block, tree, row, position, vocab, settings, scratch)
                          : by_rejection(block, tree, row, position, vocab, settings, scratch);
    if (move.child == 0) return {row, move.token};
    row = move.child;
  }
}

}  // namespace draftwire
