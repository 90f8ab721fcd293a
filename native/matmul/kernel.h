// The product of some rows of weights with some tokens, for each weight format.
#pragma once

#include "ggml_abi.h"

namespace unspool {

struct Product {
    const char* weights;  // row 0
    size_t stride;
    int64_t rows;
    int part, parts;  // the share of the rows to compute. Consecutive parts are consecutive in memory.
    int blocks;       // of 32 weights, in a row
    int tokens;
    const char* inputs;     // converted activations: [group of tokens][block][token in the group]
    float* const* outputs;  // for each token, where row 0 goes
};

struct Kernel {
    // Rows in a register tile. There should be no more parts than tiles.
    static const int PANEL_ROWS;

    int group;           // tokens in a register tile
    size_t input_bytes;  // for a block of one token
    // Converts one token's activations into place `slot` of `inputs`. Kernels with the same function can share inputs.
    void (*convert)(const float* activations, int blocks, int64_t slot, char* inputs);
    void (*multiply)(const Product& product, char* scratch);

    static size_t scratch_bytes(size_t stride, int tokens);
    // Null for a format that is not covered.
    static const Kernel* of(int type_number);
};

}  // namespace unspool
