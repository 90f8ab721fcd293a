// Turns an attention mask into lists of the KV cells that each token sees, so that attention never touches the others.
#pragma once

#include <optional>
#include <vector>

#include "ggml_abi.h"

namespace unspool {

// The part of a list of cells that one token sees.
struct Sight {
    int begin, end;
    std::vector<int> holes;  // rare: places between those that it does not see
};

// Consecutive tokens of one sequence, and all the cells that any of them sees, oldest first.
struct TokenRun {
    int64_t slice, first_token;  // along the queries' axes 3 and 1
    std::vector<int32_t> cells;
    std::vector<Sight> sights;  // one a token
};

// `ages` says when each cell was written, and may be empty. Taking cells in that order, and not by their place in the
// pool, makes a sequence's result independent of its neighbours. Returns nothing if the mask holds biases.
std::optional<std::vector<TokenRun>> find_runs(const Tensor* attention, const std::vector<uint64_t>& ages);

}  // namespace unspool
