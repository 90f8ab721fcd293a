// What a kernel is given to turn a node of a graph into steps.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "buffer.h"
#include "schedule.h"
#include "simd/simd.h"

namespace unspool {

class Plan {
  public:
    int threads = 1;
    // The steps of the node being planned.
    std::vector<std::pair<int, Work>> steps;

    void add(int64_t tasks, Work work) { steps.emplace_back(int(tasks), std::move(work)); }

    // A step that calls `body(i)` for each of `count` items, such as rows, of `size` numbers each.
    template <class Body>
    void add_each(int64_t count, int64_t size, Body body) {
        int64_t tasks = tasks_for(count, count * size / NUMBERS_IN_TASK);
        add(tasks, [=](int task, char*) {
            for (int64_t i = count * task / tasks, end = count * (task + 1) / tasks; i < end; i++) body(i);
        });
    }

    // How many tasks to cut `count` items into, if their work is `enough` for so many.
    int64_t tasks_for(int64_t count, int64_t enough) const {
        int64_t tasks = std::clamp<int64_t>(std::min(count, enough), 1, threads * TASKS_A_THREAD);
        return tasks > threads ? tasks / threads * threads : tasks;
    }

    // Has every task's `scratch` hold at least this much.
    void reserve_scratch(size_t bytes) {
        size_t each = std::max(scratch_bytes_, round_up(bytes, CACHE_LINE));
        scratch_.reserve(each * threads);
        scratch_bytes_ = each;
    }
    char* scratch(int thread) const { return scratch_.data() + thread * scratch_bytes_; }

  private:
    static constexpr int64_t NUMBERS_IN_TASK = 4096;  // about a microsecond, which handing work to a thread also takes
    static constexpr int64_t TASKS_A_THREAD = 32;
    Buffer scratch_;
    size_t scratch_bytes_ = 0;
};

}  // namespace unspool
