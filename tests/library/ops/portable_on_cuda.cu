// Instantiates the portable kernels as device code, on the smallest possible Block.
#include "../../../kernels/portable/verify.h"

using namespace draftwire;

struct OneThread {
  template <class F>
  __device__ void each(int n, F f) {
    for (int i = 0; i < n; ++i) f(i);
  }
  template <class F>
  __device__ double sum(int n, F f) {
    double total = 0;
    each(n, [&](int i) { total += f(i); });
    return total;
  }
  template <class F>
  __device__ int count(int n, F f) {
    return int(sum(n, f));
  }
  template <class F>
  __device__ int max(int n, F f) {
    int top = f(0);
    each(n, [&](int i) { top = ::max(top, f(i)); });
    return top;
  }
};

__global__ void run(Tree tree, int vocab, Settings settings, float* scratch, Outcome* outcome) {
  OneThread block;
  probabilities(block, tree.logits, vocab, settings, scratch);
  *outcome = verify(block, tree, vocab, settings, scratch);
}
