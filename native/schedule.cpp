#include "schedule.h"

#include <algorithm>
#include <thread>

namespace unspool {
namespace {

constexpr int SHARES_TRIED = 4;  // a thread's own, and its next neighbours'
// About 100 microseconds. After that the awaited thread may have lost its core, or be waiting for this one. Sleeping
// would be worse: the system tends to wake a thread on its waker's core, and ggml's own barriers then spin there.
constexpr int LONGEST_SPIN = 4096;

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
}

}  // namespace

void Schedule::add(int tasks, Work work) {
    works_.push_back(std::move(work));
    if (tasks == 1 && !steps_.empty() && steps_.back().end - steps_.back().begin == 1) {
        steps_.back().end_work++;
    } else {
        int64_t begin = steps_.empty() ? 0 : steps_.back().end;
        steps_.push_back({begin, begin + tasks, works_.size() - 1, works_.size()});
    }
}

void Schedule::run(int thread, int threads, char* scratch) {
    for (const Step& step : steps_) {
        if (done_.load(std::memory_order_acquire) >= step.end) continue;
        int owners = int(std::min<int64_t>(threads, step.end - step.begin));
        int64_t finished = 0;
        for (int i = 0; i < std::min(owners, SHARES_TRIED); i++) {
            finished += run_share(step, (thread + i) % owners, owners, scratch);
        }
        if (finished) done_.fetch_add(finished, std::memory_order_release);
        wait_for(step.end);
    }
}

int64_t Schedule::run_share(const Step& step, int owner, int owners, char* scratch) {
    int64_t tasks = step.end - step.begin, finished = 0;
    int64_t first = step.begin + tasks * owner / owners, end = step.begin + tasks * (owner + 1) / owners;
    std::atomic<int64_t>& cursor = cursors_[owner].next;
    for (int64_t seen = cursor.load(std::memory_order_relaxed); seen < end;) {
        int64_t task = std::max(seen, first);
        if (!cursor.compare_exchange_weak(seen, task + 1, std::memory_order_relaxed)) continue;
        if (!stop_ || !__atomic_load_n(stop_, __ATOMIC_RELAXED)) {
            for (size_t i = step.first_work; i < step.end_work; i++) works_[i](int(task - step.begin), scratch);
        }
        seen = task + 1, finished++;
    }
    return finished;
}

void Schedule::wait_for(int64_t tasks) const {
    for (int64_t spins = 0; done_.load(std::memory_order_acquire) < tasks; spins++) {
        spins < LONGEST_SPIN ? relax() : std::this_thread::yield();
    }
}

}  // namespace unspool
