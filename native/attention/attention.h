// Flash attention nodes: works out what each token sees, and cuts the work into tasks.
#pragma once

#include <deque>
#include <unordered_map>

#include "attention/kernel.h"
#include "plan.h"

namespace unspool {

class Attention {
  public:
    void begin_graph() { writes_.clear(), masks_.clear(); }
    // Sees every node of the graph, to learn which cells of a KV cache it writes.
    void notice(const Tensor* node);
    bool plan(Plan& plan, const Tensor* node);

  private:
    // Layers with one mask share its analysis.
    struct Mask {
        const Tensor* first_user;
        std::optional<std::vector<TokenRun>> runs;
    };
    const Mask& mask_of(const Tensor* node);
    const std::vector<uint64_t>& ages_in(const Tensor* keys);

    std::vector<const Tensor*> writes_;
    std::deque<Mask> masks_;
    // For the first layer of each KV cache, by its address: when each cell was last written.
    std::unordered_map<const char*, std::vector<uint64_t>> ages_;
    uint64_t clock_ = 0;
    Buffer partials_;
};

}  // namespace unspool
