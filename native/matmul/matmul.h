// Matrix products with weights, dense or mixture-of-experts: cuts them into tasks for a kernel.
#pragma once

#include <deque>
#include <vector>

#include "ggml_abi.h"
#include "matmul/kernel.h"
#include "plan.h"

namespace unspool {

class Matmul {
  public:
    // Whether Q8_0 weights get 16-bit activations. Beside coarser weights, 8 bits lose next to nothing, in half the
    // time.
    bool is_precise = true;

    void begin_graph() { converted_ = nullptr, planned_.clear(); }
    // Sees every node of the graph, in case it overwrites activations that have been converted.
    void notice(const Tensor* node);
    bool plan_dense(Plan& plan, const Tensor* node);
    bool plan_experts(Plan& plan, const Tensor* node);

  private:
    // The tokens that go to one expert, in consecutive slots of `inputs_`.
    struct Expert {
        int64_t number, first_slot;
        int tokens;
    };
    // One of the graph's products, whose parts are shared out among so many threads.
    struct Planned {
        const Tensor* node;
        int64_t parts, owners;
        const Planned* next = nullptr;
        const char* start(int64_t matrix, int64_t thread) const;
    };
    const Planned& add_planned(const Tensor* node, int64_t parts, int threads);
    const char* after(const Planned& product, size_t expert, int64_t part) const;
    const Kernel* kernel_for(const Tensor* node) const;
    void route(const Tensor* node, int group);

    std::deque<Planned> planned_;
    // Activations are converted once for the products that share them: queries, keys and values; gate and up.
    Buffer inputs_;
    const Tensor* converted_ = nullptr;
    const Kernel* converted_for_ = nullptr;

    // Filled while the graph runs, since it computes the routing.
    std::vector<Expert> experts_;
    std::vector<int64_t> next_slots_;
    std::vector<const float*> sources_;  // for each slot; null in one that pads a group
    std::vector<float*> outputs_;
};

}  // namespace unspool
