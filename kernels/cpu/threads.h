// The thread pool that every CPU kernel runs on.
//
// It is not OpenMP because both services may share the same cores. Idle workers here stop
// spinning within a fraction of a millisecond, and a loop never waits for a worker to wake up:
// tasks go to whichever threads are running. OpenMP's wait policy is fixed by the environment
// when torch loads it, and its barriers wait for the whole team.
#pragma once

#include <functional>

namespace draftwire {

// The number of threads, the caller's included.
void set_thread_count(int count);
int thread_count();

// Runs task(0) to task(tasks - 1) and returns when all are done. Tasks must not call it.
void parallel_for(int tasks, const std::function<void(int)>& task);

}  // namespace draftwire
