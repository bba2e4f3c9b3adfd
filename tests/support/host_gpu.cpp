// Runs kernels/cuda/kernels.cu on the host: a block is LANES warps of LANES real threads.
#include <atomic>
#include <cstring>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#define KERNEL static void
#define SHARED static
#define UNROLL
#define ROLLED

constexpr int kLanes = LANES;

namespace {

template <int Threads>
class Barrier {
 public:
  void wait() {
    const int round = round_;
    if (++arrived_ == Threads) {
      arrived_ = 0;
      ++round_;
    }
    while (round_ == round) std::this_thread::yield();
  }

 private:
  std::atomic<int> arrived_ = 0, round_ = 0;
};

Barrier<kLanes * kLanes> whole_block;
Barrier<kLanes> warps[kLanes];
int blocks;
thread_local int this_thread, this_block;

int thread_index() { return this_thread; }
int block_index() { return this_block; }
int block_count() { return blocks; }
void barrier() { whole_block.wait(); }
int popcount(unsigned bits) { return __builtin_popcount(bits); }

// The values of all the lanes of this warp. It orders nothing between warps, as on a GPU.
template <class T>
const T* share(T value) {
  static T values[2][kLanes][kLanes];
  thread_local int turn = 0;
  T* row = values[turn ^= 1][this_thread / kLanes];
  row[this_thread % kLanes] = value;
  warps[this_thread / kLanes].wait();
  return row;
}

template <class T>
T shuffle_xor(T value, int mask) {
  return share(value)[(this_thread % kLanes) ^ mask];
}

unsigned votes_of(bool vote) {
  const bool* votes = share(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

}  // namespace

#include "../../kernels/cuda/kernels.cu"

namespace {

template <class... Parameters, size_t... Index>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<Index...>) {
  kernel(*static_cast<Parameters*>(arguments[Index])...);
}

template <class... Parameters>
void run(void (*kernel)(Parameters...), void** arguments) {
  std::vector<std::thread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([=] {
      this_thread = thread;
      for (this_block = 0; this_block < blocks; ++this_block) {
        call(kernel, arguments, std::index_sequence_for<Parameters...>());
        barrier();  // the next block takes over the shared memory
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

// Takes what cuLaunchKernel takes. Not for two threads at once.
extern "C" void launch(const char* kernel, int block_count, void** arguments) {
  blocks = block_count;
  if (!std::strcmp(kernel, "probabilities_kernel")) return run(probabilities_kernel, arguments);
  if (!std::strcmp(kernel, "verify_kernel")) return run(verify_kernel, arguments);
  if (!std::strcmp(kernel, "move_kv_kernel")) return run(move_kv_kernel, arguments);
  std::terminate();
}
