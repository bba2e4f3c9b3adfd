// Runs the portable sampling kernels on the CPU, one thread to a row or tree, and binds them.
#include <algorithm>

#include "../portable/verify.h"
#include "bindings.h"
#include "serial_block.h"
#include "threads.h"

namespace draftwire {
namespace {

using namespace nb::literals;
using Ints = Array<const int, 1>;
using Logits = Array<const float, 2>;
using SettingsBytes = Array<const uint8_t, 1>;

const Settings* checked_settings(const SettingsBytes& bytes, size_t count) {
  require(bytes.size() == count * sizeof(Settings), "the settings do not fit the batch");
  return reinterpret_cast<const Settings*>(bytes.data());
}

bool are_starts(const Ints& starts, size_t total) {
  const int *begin = starts.data(), *end = begin + starts.size();
  return begin != end && *begin == 0 && size_t(end[-1]) == total && std::is_sorted(begin, end);
}

bool are_tokens(const Ints& tokens, int vocab) {
  return std::all_of(tokens.data(), tokens.data() + tokens.size(),
                     [=](int t) { return t >= 0 && t < vocab; });
}

void apply_probabilities(const Logits& logits, const SettingsBytes& bytes,
                         const Array<float, 2>& out) {
  require(logits.shape(1) > 0 && has_shape(out, {logits.shape(0), logits.shape(1)}),
          "out must have the logits' shape");
  const Settings* settings = checked_settings(bytes, logits.shape(0));
  parallel_for(logits.shape(0), [&](int row) {
    const SerialBlock block;
    probabilities(block, &logits(row, 0), logits.shape(1), settings[row], &out(row, 0));
  });
}

void apply_verify(const Logits& logits, const SettingsBytes& bytes, const Ints& row_starts,
                  const Ints& parents, const Ints& tokens, const Ints& drawn,
                  const Ints& proposal_starts, const Ints& proposal_tokens,
                  const Array<const float, 1>& draft_probs, const Array<int, 2>& out) {
  const size_t rows = logits.shape(0), trees = out.shape(0);
  const int vocab = logits.shape(1);
  const Settings* settings = checked_settings(bytes, trees);
  require(out.shape(1) == 2 && row_starts.size() == trees + 1 && are_starts(row_starts, rows),
          "the trees do not fit the logits");
  require(parents.size() == rows && tokens.size() == rows && drawn.size() == rows,
          "every row needs a parent, a token and a drawn flag");
  require(proposal_starts.size() == rows + 1 &&
              are_starts(proposal_starts, proposal_tokens.size()) &&
              draft_probs.size() == proposal_tokens.size(),
          "the proposals do not fit the rows");
  require(are_tokens(tokens, vocab) && are_tokens(proposal_tokens, vocab),
          "a token is outside the vocabulary");
  for (size_t i = 0; i < trees; ++i)
    require(row_starts(i) < row_starts(i + 1), "a tree has no root");

  parallel_for(trees, [&](int i) {
    const int root = row_starts(i);
    const Tree tree{row_starts(i + 1) - root,
                    &logits(root, 0),
                    &parents(root),
                    &tokens(root),
                    &drawn(root),
                    &proposal_starts(root),
                    proposal_tokens.data(),
                    draft_probs.data()};
    thread_local std::vector<float> scratch;
    scratch.resize(vocab);
    const SerialBlock block;
    const Outcome outcome = verify(block, tree, vocab, settings[i], scratch.data());
    out(i, 0) = outcome.last_row;
    out(i, 1) = outcome.token;
  });
}

}  // namespace

void bind_sampling(nb::module_& module) {
  const auto out = "out"_a.noconvert();
  module.def("probabilities", apply_probabilities, "logits"_a, "settings"_a, out, WithoutGil());
  module.def("verify", apply_verify, "logits"_a, "settings"_a, "row_starts"_a, "parents"_a,
             "tokens"_a, "drawn"_a, "proposal_starts"_a, "proposal_tokens"_a, "draft_probs"_a, out,
             WithoutGil());
}

}  // namespace draftwire
