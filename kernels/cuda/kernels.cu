// The CUDA kernels, which draftwire/backends/cuda/ops.py launches. FORMAT names the logits' format.
//
// A block takes a whole row or tree, and then the next that no other block has, so that scratch
// memory is needed for each block and not for each row.
#include "../portable/verify.h"
#include "block.h"

using namespace draftwire;

PORTABLE int* block_scratch(int* scratch, int vocab) {
  return scratch + u64(block_index()) * kScratchWords * vocab;
}

KERNEL probabilities_kernel(const FORMAT* logits, int rows, int vocab, int row_stride,
                            const Settings* settings, int* scratch, float* out) {
  SHARED CudaBlock::Shared shared;
  CudaBlock block(shared);
  const Logits<FORMAT> all{logits, vocab, u64(row_stride)};
  for (int row = block_index(); row < rows; row += block_count()) {
    probabilities(block, all.from_row(row), settings[row], block_scratch(scratch, vocab),
                  out + u64(row) * vocab);
  }
}

KERNEL verify_kernel(const FORMAT* logits, int trees, int vocab, int row_stride,
                     const Settings* settings, const int* row_starts, const int* parents,
                     const int* tokens, const int* drawn, const int* proposal_starts,
                     const int* proposal_tokens, const float* draft_probs, int* scratch,
                     Outcome* out) {
  SHARED CudaBlock::Shared shared;
  CudaBlock block(shared);
  const Logits<FORMAT> all{logits, vocab, u64(row_stride)};
  const Forest forest{row_starts,      parents,         tokens,     drawn,
                      proposal_starts, proposal_tokens, draft_probs};
  for (int tree = block_index(); tree < trees; tree += block_count()) {
    const Outcome outcome =
        verify(block, forest, tree, all, settings[tree], block_scratch(scratch, vocab));
    if (thread_index() == 0) out[tree] = outcome;
  }
}

// One block for each path and plane, a plane being one layer's keys or values, [slots, words].
// A move may overwrite the source of an earlier one in its path, so a thread keeps to one word
// and makes the moves in order.
KERNEL move_kv_kernel(int* cache, int planes, int slots, int words, const int* path_starts,
                      const int* moves) {
  const int path = block_index() / planes;
  int* plane = cache + u64(block_index() % planes) * slots * words;
  for (int word = thread_index(); word < words; word += kThreads) {
    for (int move = path_starts[path]; move < path_starts[path + 1]; ++move) {
      plane[u64(moves[2 * move + 1]) * words + word] = plane[u64(moves[2 * move]) * words + word];
    }
  }
}
