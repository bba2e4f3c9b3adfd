// A pool in which threads claim tasks from one counter.
#include "threads.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace draftwire {
namespace {

// Long enough to bridge the Python between two layers, short against a pass of a draft model.
constexpr auto kSpinTime = std::chrono::microseconds(200);

template <class Done>
bool spin_until(Done done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    relax();
  }
  return true;
}

class Pool {
 public:
  int size() const { return size_; }

  void resize(int count) {
    const std::lock_guard lock(caller_);
    unclaimed_ = kStop;
    unclaimed_.notify_all();
    for (std::thread& worker : workers_) worker.join();
    workers_.clear();
    unclaimed_ = 0;
    for (int i = 1; i < count; ++i) workers_.emplace_back([this] { work(); });
    size_ = count;
  }

  void run(int tasks, const std::function<void(int)>& task) {
    const std::lock_guard lock(caller_);
    task_ = &task;
    tasks_ = tasks;
    unfinished_ = tasks;
    unclaimed_ = tasks;
    unclaimed_.notify_all();
    drain();
    while (!spin_until([this] { return unfinished_ == 0; })) std::this_thread::yield();
  }

 private:
  static constexpr int kStop = -1;

  // `task_` is read only after a claim, which keeps `run` from returning, so it is never stale.
  void drain() {
    for (int left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      (*task_)(tasks_ - left);
      --unfinished_;
      left = unclaimed_;
    }
  }

  void work() {
    while (unclaimed_ != kStop) {
      drain();
      if (!spin_until([this] { return unclaimed_ != 0; })) unclaimed_.wait(0);
    }
  }

  std::mutex caller_;
  std::vector<std::thread> workers_;
  std::atomic<int> size_ = 1;
  const std::function<void(int)>* task_ = nullptr;
  int tasks_ = 0;
  alignas(64) std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
};

Pool& pool = *new Pool;  // never destroyed: a model thread may still be in a kernel at exit

}  // namespace

void set_thread_count(int count) { pool.resize(count); }

int thread_count() { return pool.size(); }

void parallel_for(int tasks, const std::function<void(int)>& task) {
  if (tasks == 1)
    task(0);
  else
    pool.run(tasks, task);
}

}  // namespace draftwire
