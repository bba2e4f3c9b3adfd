// Runs kernels/cuda on the host: a block is THREADS real threads, in warps of LANES.
// The blocks of a team run at once, and teams run one after another.
#include <atomic>
#include <cstring>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#define KERNEL static void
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

constexpr int kMostMembers = 8;

Barrier<THREADS> blocks[kMostMembers];
Barrier<kLanes> warps[kMostMembers][kLanes];
int teams, members;
thread_local int this_thread, this_team, this_member;

int thread_index() { return this_thread; }
int team_index() { return this_team; }
int team_count() { return teams; }
int member_index() { return this_member; }
int member_count() { return members; }
void barrier() { blocks[this_member].wait(); }
int popcount(unsigned bits) { return __builtin_popcount(bits); }

template <class T>
T& block_memory() {
  static T memory[kMostMembers];
  return memory[this_member];
}

unsigned arrive(unsigned* arrivals) { return __atomic_fetch_add(arrivals, 1, __ATOMIC_RELEASE); }
void wait_for(const unsigned* arrivals, unsigned count) {
  while (__atomic_load_n(arrivals, __ATOMIC_ACQUIRE) < count) std::this_thread::yield();
}

// The values of all the lanes of this warp. It orders nothing between warps, as on a GPU.
template <class T>
const T* share(T value) {
  static T values[kMostMembers][2][kLanes][kLanes];
  thread_local int turn = 0;
  T* row = values[this_member][turn ^= 1][this_thread / kLanes];
  row[this_thread % kLanes] = value;
  warps[this_member][this_thread / kLanes].wait();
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

#ifdef BITS
#include "host_tensor_cores.h"
// The kernels come last, since they use all of the above.
#include "../../kernels/cuda/products.cu"
#else
#include "../../kernels/cuda/kernels.cu"
#endif

namespace {

template <class... Parameters, size_t... Index>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<Index...>) {
  kernel(*static_cast<Parameters*>(arguments[Index])...);
}

template <class... Parameters>
void run(void (*kernel)(Parameters...), void** arguments) {
  std::vector<std::thread> threads;
  for (int thread = 0; thread < members * THREADS; ++thread) {
    threads.emplace_back([=] {
      this_thread = thread % THREADS, this_member = thread / THREADS;
      for (this_team = 0; this_team < teams; ++this_team) {
        call(kernel, arguments, std::index_sequence_for<Parameters...>());
        barrier();  // the next block takes over the shared memory
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

// Takes what cuLaunchKernel takes. Not for two threads at once.
extern "C" void launch(const char* kernel, int grid_x, int grid_y, void** arguments) {
  teams = grid_x, members = grid_y;
  if (members > kMostMembers) std::terminate();
#ifdef BITS
  if (!std::strcmp(kernel, "product_kernel")) return run(product_kernel, arguments);
#else
  if (!std::strcmp(kernel, "likeliest_kernel")) return run(likeliest_kernel, arguments);
  if (!std::strcmp(kernel, "verify_kernel")) return run(verify_kernel, arguments);
  if (!std::strcmp(kernel, "move_kv_kernel")) return run(move_kv_kernel, arguments);
#endif
  std::terminate();
}
