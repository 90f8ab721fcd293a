// The product of some rows of weights with some tokens, for each weight format.
#pragma once

#include <algorithm>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "ggml_abi.h"
#include "simd/simd.h"

namespace unspool {

// Rows in a register tile. A product should have no more parts than tiles.
constexpr int PANEL_ROWS = 2 * LANES;

struct Product {
    const char* weights;  // row 0
    size_t stride;
    int64_t rows;
    int part, parts;  // the share of the rows to compute. Consecutive parts are consecutive in memory.
    int blocks;       // of 32 weights, in a row
    int tokens = 0;
    const char* inputs = nullptr;     // converted activations: [group of tokens][block][token in the group]
    float* const* outputs = nullptr;  // for each token, where row 0 goes
    const char* next = nullptr;       // the weights that this thread will read afterwards, if not the next part's

    int64_t first_row(int64_t of_part) const {
        return std::min(rows, divide_up(rows, PANEL_ROWS) * of_part / parts * PANEL_ROWS);
    }
    // What to prefetch while the rows before `row` are computed, in a part that ends at `end`.
    uintptr_t after(int64_t row, int64_t end) const {
        return row >= end && next ? uintptr_t(next) : uintptr_t(weights) + row * stride;
    }
};

// Whether this is AMD's Zen 5 or later, whose L1 cache can wait on several times as many lines as earlier cores'.
inline bool has_deep_prefetch() {
#if defined(__x86_64__)
    unsigned signature = 0, unused;
    __builtin_cpu_init();
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    return __builtin_cpu_is("amd") && (signature >> 8 & 15) + (signature >> 20 & 255) >= 0x1A;
#else
    return false;
#endif
}

// Such a core is quickest on one stream of weights that is prefetched into its L1 cache. Others get many streams, into
// their L2. The results are the same.
inline bool reads_many_streams = !has_deep_prefetch();

struct Kernel {
    static constexpr size_t PANEL_BYTES = 20 << 10;  // unpacked weights, which must stay in the L1 cache

    int group;           // tokens in a register tile
    size_t input_bytes;  // for a block of one token
    // Converts one token's activations into place `slot` of `inputs`. Kernels with the same function can share inputs.
    void (*convert)(const float* activations, int blocks, int64_t slot, char* inputs);
    void (*multiply)(const Product& product, char* scratch);

    static size_t scratch_bytes(size_t stride, int tokens) {
        return PANEL_BYTES + PANEL_ROWS * (tokens * sizeof(float) + stride);
    }
};

// By the type's number in GGUF files. Null for a format that is not covered.
inline std::array<const Kernel*, 256> kernels{};
// The latter is no number of GGUF's: it is the same format with 16-bit activations, where those are quick.
constexpr int Q8_0 = 8, PRECISE_Q8_0 = 63;
// Likewise, for the same format on the CPU's own instruction.
constexpr int BF16 = 30, NATIVE_BF16 = 62;

// The grids of the IQ2 and IQ3 formats, by the type's number. Python reads them out of ggml. An entry has the rank of
// each weight's magnitude: a nibble each for IQ3, and for IQ2 two bits each, in the order 0, 1, 4, 5, 2, 3, 6, 7.
alignas(CACHE_LINE) inline uint16_t grids[23][1024 + 32];

}  // namespace unspool
