// Runs a list of steps on ggml's threads, with work stealing in place of barriers.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace unspool {

// Does one of a step's tasks. `scratch` is the running thread's own, aligned to a cache line.
using Work = std::function<void(int task, char* scratch)>;

// A step's tasks may run at once, and start when all tasks of the step before have ended. A step is complete when its
// tasks are, whichever threads ran them, so a thread that the system has descheduled holds up at most one task.
class Schedule {
  public:
    // Once `*stop` is set, the remaining tasks are skipped. It may be null.
    Schedule(int threads, const char* stop) : cursors_(threads), stop_(stop) {}

    void add(int tasks, Work work);
    // Called once by every thread. Returns when all steps are complete.
    void run(int thread, int threads, char* scratch);

  private:
    // Tasks are numbered through all steps. Steps of one task each are joined, so that they need no waiting between
    // them.
    struct Step {
        int64_t begin, end;
        size_t first_work, end_work;
    };
    // The next unclaimed task in one thread's share of a step.
    struct alignas(64) Cursor {
        std::atomic<int64_t> next{0};
    };

    int64_t run_share(const Step& step, int owner, int owners, char* scratch);
    void wait_for(int64_t tasks) const;

    std::vector<Work> works_;
    std::vector<Step> steps_;
    std::vector<Cursor> cursors_;
    const char* stop_;
    alignas(64) std::atomic<int64_t> done_{0};
};

}  // namespace unspool
