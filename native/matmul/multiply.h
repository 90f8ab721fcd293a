// The loops of a product, for any format. CMake includes this after each file of formats/, in a source of its own.
#pragma once

#include <algorithm>
#include <utility>

#include "matmul/format.h"
#include "matmul/kernel.h"

namespace unspool {

// A tile is VECTORS * LANES rows by a group of tokens. Its sums, a vector of weights for each part of its rows, and a
// broadcast activation all stay in registers.
constexpr int ROWS = PANEL_ROWS, VECTORS = ROWS / LANES;
constexpr size_t PANEL_BYTES = Kernel::PANEL_BYTES;
constexpr int FEW = 4;             // tokens, up to which weights are used as they are unpacked
constexpr int STREAM_LEAD = 2048;  // bytes that prefetching runs ahead of a stream

// Asks for the rows that come next, evenly over a known number of ticks. A burst would stall on the few misses that a
// core can have in flight, and leave memory idle for the rest of the time.
class Prefetcher {
  public:
    Prefetcher(uintptr_t from, size_t bytes, size_t ticks) : at_(from), step_(divide_up(bytes, ticks)) {}
    INLINE void tick() {
        fetch(at_);
        if (__builtin_expect(step_ > CACHE_LINE, 0)) {
            for (size_t offset = CACHE_LINE; offset < step_; offset += CACHE_LINE) fetch(at_ + offset);
        }
        at_ += step_;
    }

  private:
    static INLINE void fetch(uintptr_t address) { reads_many_streams ? prefetch_far(address) : prefetch(address); }
    uintptr_t at_;
    size_t step_;
};

template <class Arithmetic>
void convert(const float* activations, int blocks, int64_t slot, char* inputs) {
    constexpr int GROUP = Arithmetic::GROUP;
    auto* to = reinterpret_cast<typename Arithmetic::Input*>(inputs) + slot / GROUP * GROUP * blocks + slot % GROUP;
    for (int b = 0; b < blocks; b++) Arithmetic::convert(activations + b * BLOCK, to[b * GROUP]);
}

// Decoding is bound by memory: each weight goes from there through registers, once. Lane i takes the row that is
// i * `apart` after `row`. Adjacent rows prefetch as many bytes from `ahead` on, and distant ones their own streams.
template <class Format, int T, bool ADJACENT>
OUTLINED void multiply_few(const Product& p, int64_t row, int64_t apart, uintptr_t ahead) {
    using Arithmetic = typename Format::Arithmetic;
    constexpr int BLOCKS = Format::WEIGHTS / BLOCK, SHARE = divide_up(LANES, BLOCKS);
    constexpr int STEP = LANES * Format::BYTES / BLOCKS;
    size_t stride = apart * p.stride;
    const char* at = p.weights + row * p.stride;
    auto* x = reinterpret_cast<const typename Arithmetic::Input*>(p.inputs);
    Floats sums[T][1] = {};
    for (int units = p.blocks / BLOCKS; units > 0; units--, at += Format::BYTES) {
        Rows rows(at, stride);
        int block = 0;
        Format::unpack(rows, [&](const auto& w) INLINED {
            if constexpr (ADJACENT) {
                UNROLL for (int offset = 0; offset < STEP; offset += CACHE_LINE) prefetch(ahead + offset);
                ahead += STEP;
            } else {  // each block asks for a later unit of its share of the lanes
                UNROLL for (int i = 0; i < SHARE; i++) {
                    uintptr_t lane = uintptr_t(BLOCKS == 1 ? rows[i] : at + (block * SHARE + i) % LANES * stride);
                    UNROLL for (int offset = 0; offset < Format::BYTES; offset += CACHE_LINE) {
                        prefetch_far(lane + STREAM_LEAD + offset);
                    }
                }
            }
            Arithmetic::template multiply<1, T>(&w, x, sums);
            x += Arithmetic::GROUP, block++;
        });
    }
    UNROLL for (int t = 0; t < T; t++) {
        if constexpr (ADJACENT) {
            store(p.outputs[t] + row, sums[t][0]);
        } else {
            UNROLL for (int i = 0; i < LANES; i++) p.outputs[t][row + i * apart] = sums[t][0][i];
        }
    }
}

template <class Arithmetic, int T>
OUTLINED void tile(const typename Arithmetic::Stored* __restrict panel, const typename Arithmetic::Input* __restrict x,
                   int blocks, Floats (*__restrict sums)[VECTORS], Prefetcher& shared) {
    Prefetcher ahead = shared;
    Floats held[T][VECTORS];
    UNROLL for (int t = 0; t < T; t++) { UNROLL for (int v = 0; v < VECTORS; v++) held[t][v] = sums[t][v]; }
    for (int b = 0; b < blocks; b++) {
        ahead.tick();
        Arithmetic::template multiply<VECTORS, T>(panel + b * VECTORS, x + b * Arithmetic::GROUP, held);
    }
    UNROLL for (int t = 0; t < T; t++) { UNROLL for (int v = 0; v < VECTORS; v++) sums[t][v] = held[t][v]; }
    shared = ahead;
}

// Prefill is bound by arithmetic: a stretch of the rows is unpacked into a panel once, and serves every token.
template <class Format>
void multiply_many(const Product& p, const char* weights, uintptr_t next, Floats (*sums)[VECTORS], char* scratch) {
    using Arithmetic = typename Format::Arithmetic;
    using Stored = typename Arithmetic::Stored;
    constexpr int GROUP = Arithmetic::GROUP, UNIT = Format::WEIGHTS / BLOCK;
    constexpr int MOST = PANEL_BYTES / (VECTORS * sizeof(Stored)) / UNIT * UNIT;
    static_assert(MOST > 0);
    auto* panel = reinterpret_cast<Stored*>(scratch);
    auto* inputs = reinterpret_cast<const typename Arithmetic::Input*>(p.inputs);
    size_t ticks = size_t(p.blocks) * (VECTORS + divide_up(p.tokens, GROUP));
    Prefetcher ahead(next, ROWS * p.stride, ticks);
    std::memset(sums, 0, p.tokens * sizeof *sums);
    int stretch = round_up(divide_up(p.blocks, divide_up(p.blocks, MOST)), UNIT);
    for (int first = 0; first < p.blocks; first += stretch) {
        int blocks = std::min(stretch, p.blocks - first);
        for (int v = 0; v < VECTORS; v++) {
            const char* at = weights + v * LANES * p.stride + first / UNIT * Format::BYTES;
            Stored* to = panel + v;
            for (int b = 0; b < blocks; b += UNIT, at += Format::BYTES) {
                Format::unpack(Rows(at, p.stride), [&](const auto& w) INLINED {
                    ahead.tick();
                    *to = w, to += VECTORS;
                });
            }
        }
        for (int t = 0; t < p.tokens; t += GROUP) {
            with_constant<GROUP>(p.tokens - t, [&](auto count) INLINED {
                tile<Arithmetic, count>(panel, inputs + size_t(t) * p.blocks + first * GROUP, blocks, sums + t, ahead);
            });
        }
    }
}

// Scratch holds a panel, each token's sums, and a padded copy of the last rows if they do not fill a tile.
template <class Format>
void multiply_tiles(const Product& p, int64_t first, int64_t end, char* scratch) {
    auto* sums = reinterpret_cast<Floats(*)[VECTORS]>(scratch + PANEL_BYTES);
    for (int64_t row = first; row < end; row += ROWS) {
        const char* weights = p.weights + row * p.stride;
        size_t rows = std::min<int64_t>(ROWS, end - row);
        if (rows < ROWS) {
            char* padded = static_cast<char*>(std::memset(sums + p.tokens, 0, ROWS * p.stride));
            size_t row_bytes = size_t(p.blocks) * BLOCK / Format::WEIGHTS * Format::BYTES;
            weights = static_cast<char*>(std::memcpy(padded, weights, (rows - 1) * p.stride + row_bytes));
        }
        multiply_many<Format>(p, weights, p.after(row + ROWS, end), sums, scratch);
        for (int t = 0; t < p.tokens; t++) {
            if (rows == ROWS) {
                UNROLL for (int v = 0; v < VECTORS; v++) store(p.outputs[t] + row + v * LANES, sums[t][v]);
            } else {
                std::memcpy(p.outputs[t] + row, sums[t], rows * sizeof(float));
            }
        }
    }
}

template <class Format>
void multiply(const Product& p, char* scratch) {
    int64_t row = p.first_row(p.part), end = p.first_row(p.part + 1);
    auto few = [&](int64_t first, int64_t apart) {
        with_constant<FEW>(p.tokens, [&](auto count) INLINED {
            apart == 1 ? multiply_few<Format, count, true>(p, first, 1, p.after(first + LANES, end))
                       : multiply_few<Format, count, false>(p, first, apart, 0);
        });
    };
    if (p.tokens <= FEW && reads_many_streams) {
        // Streams a multiple of 4 KiB apart would all compete for one set of the L1 cache.
        int64_t apart = p.rows / LANES;
        if (apart > 1 && apart * p.stride % 2048 == 0) apart--;
        for (row = apart * p.part / p.parts; row < apart * (p.part + 1) / p.parts; row++) few(row, apart);
        if (p.part + 1 < p.parts) return;
        row = apart * LANES;
    }
    for (; p.tokens <= FEW && row + LANES <= end; row += LANES) few(row, 1);
    multiply_tiles<Format>(p, row, end, scratch);
}

template <class Format, class Arithmetic = typename Format::Arithmetic>
constexpr Kernel KERNEL{Arithmetic::GROUP, sizeof(typename Arithmetic::Input), convert<Arithmetic>, multiply<Format>};

namespace {

template <int NUMBER>
void register_format() {
    if constexpr (Format<NUMBER>::WEIGHTS > 0) kernels[NUMBER] = &KERNEL<Format<NUMBER>>;
}

template <int... NUMBERS>
bool register_formats(std::integer_sequence<int, NUMBERS...>) {
    return (register_format<NUMBERS>(), ..., true);
}

// Those that this source has included, when the library loads.
[[maybe_unused]] const bool is_registered = register_formats(std::make_integer_sequence<int, 64>());

}  // namespace
}  // namespace unspool
