// Three ways to multiply a block of 32 weights by 32 activations: in 8-bit integers, 16-bit integers, or floats.
//
// Each lane of a vector is another row of weights, and activations are broadcast. No sum crosses lanes, so a result is
// the same, bit for bit, however many rows and tokens are computed with it. Each arithmetic has:
//   Input       a block of one token's activations, which `convert` makes from floats
//   Weights     a block of LANES rows, as a format unpacks it
//   Stored      the same, in the form that is quickest to use many times
//   GROUP       the tokens in a register tile
//   multiply    adds the products of R blocks of weights and T of activations to sums[T][R]
#pragma once

#include <cmath>

#include "simd/simd.h"

namespace unspool {

constexpr int BLOCK = 32;

// Rounds a block to integers of at most `limit`, and returns the scale. NaN and infinity carry over into the scale.
INLINE float quantize(const float* x, float limit, Ints (&codes)[BLOCK / LANES]) {
    Ints magnitudes{};
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
        Ints bits = load<Ints>(x + i) & 0x7FFFFFFF;
        magnitudes = bits > magnitudes ? bits : magnitudes;
    }
    int32_t peak_bits = max_of(magnitudes);
    float peak = load<float>(&peak_bits), factor = peak > 1e-30f ? limit / peak : 0;
    int32_t if_finite = peak < INFINITY ? -1 : 0;
    UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
        Floats rounded = fma(load(x + i * LANES), splat(factor), splat(ROUNDER));
        codes[i] = (Ints)((Unsigned)rounded - (Unsigned)splat(ROUNDER)) & if_finite;
    }
    return peak * (1 / limit);
}

// A weight is scale * (code - ZERO), plus an offset if there is one. A block has PARTS scales.
// For dot_bytes, |code - ZERO| may be at most 16 * PARTS.
template <int ZERO, int PARTS, bool HAS_OFFSET>
struct Int8 {
    static constexpr int GROUP = REGISTERS == 16 ? 4 : 8;
    struct Input {
        int32_t codes[8];
        int32_t starts[PARTS];  // -ZERO times the sum of the part's codes
        float scale, total;
    };
    struct Weights {
        Ints codes[8];
        Floats scales[PARTS], offset;
    };
    using Stored = Weights;

    static void convert(const float* x, Input& input) {
        Ints codes[BLOCK / LANES], sums[PARTS] = {}, second_pair;
        input.scale = quantize(x, 127, codes);
        UNROLL for (int i = 0; i < BLOCK / LANES; i++) sums[i * LANES * PARTS / BLOCK] += codes[i];
        UNROLL for (int i = 0; i < BLOCK / LANES; i++) store_bytes(input.codes + i * LANES / 4, codes[i]);
        UNROLL for (int lane = 0; lane < LANES; lane++) second_pair[lane] = lane & 2 ? -1 : 0;
        int32_t total = 0;
        UNROLL for (int part = 0; part < PARTS; part++) {
            int32_t both = sum_of(sums[part]), second = sum_of(sums[part] & second_pair);
            input.starts[part] = byte_sum_start(-ZERO * (both - second), -ZERO * second);
            total += both;
        }
        input.total = float(total) * input.scale;
    }

    template <int R, int T>
    static INLINE void multiply(const Weights* w, const Input* x, Floats (*sums)[R]) {
        UNROLL for (int part = 0; part < PARTS; part++) {
            Ints dots[T][R];
            UNROLL for (int t = 0; t < T; t++) {
                UNROLL for (int r = 0; r < R; r++) dots[t][r] = splat(ZERO ? x[t].starts[part] : 0);
            }
            UNROLL for (int i = 0; i < 8 / PARTS; i++) {
                int j = part * 8 / PARTS + i;
                UNROLL for (int t = 0; t < T; t++) {
                    Ints four = splat(x[t].codes[j]);
                    UNROLL for (int r = 0; r < R; r++) dots[t][r] = dot_bytes(dots[t][r], w[r].codes[j], four);
                }
            }
            UNROLL for (int t = 0; t < T; t++) {
                UNROLL for (int r = 0; r < R; r++) {
                    Floats dot = to_floats(byte_sum_total(dots[t][r]));
                    sums[t][r] = fma(dot, w[r].scales[part] * x[t].scale, sums[t][r]);
                    if (HAS_OFFSET && part == 0) sums[t][r] = fma(w[r].offset, splat(x[t].total), sums[t][r]);
                }
            }
        }
    }
};

// For signed 8-bit weights. On AVX2 their products with 8-bit activations take as many instructions as with 16-bit
// ones, and the wider ones are far nearer to the 32-bit result.
struct Int16 {
    static constexpr int GROUP = REGISTERS == 16 ? 4 : 8;
    struct Input {
        int32_t codes[16];  // of each four activations, the even pair and then the odd pair
        float scale;
    };
    struct Weights {
        Ints codes[8];
        Floats scales[1];
        INLINE Ints pair(int j) const { return j % 2 ? (Ints)((Shorts)codes[j / 2] >> 8) : even_bytes(codes[j / 2]); }
    };
    struct Stored {
        Ints pairs[16];
        Floats scales[1];
        INLINE void operator=(const Weights& packed) {
            UNROLL for (int j = 0; j < 16; j++) pairs[j] = packed.pair(j);
            scales[0] = packed.scales[0];
        }
        INLINE Ints pair(int j) const { return pairs[j]; }
    };

    static constexpr int even_then_odd(int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2; }

    static void convert(const float* x, Input& input) {
        Ints codes[BLOCK / LANES];
        input.scale = quantize(x, 32767, codes);
        UNROLL for (int i = 0; i < BLOCK / LANES; i++) store_shorts(
            input.codes + i * LANES / 2, permute<even_then_odd>(codes[i], std::make_index_sequence<LANES>()));
    }

    template <int R, int T, class AnyWeights>
    static INLINE void multiply(const AnyWeights* w, const Input* x, Floats (*sums)[R]) {
        Ints dots[T][R] = {};
        UNROLL for (int j = 0; j < 16; j++) {
            UNROLL for (int t = 0; t < T; t++) {
                Ints two = splat(x[t].codes[j]);
                UNROLL for (int r = 0; r < R; r++) dots[t][r] = dot_shorts(dots[t][r], w[r].pair(j), two);
            }
        }
        UNROLL for (int t = 0; t < T; t++) {
            UNROLL for (int r = 0; r < R; r++) {
                sums[t][r] = fma(to_floats(dots[t][r]), w[r].scales[0] * x[t].scale, sums[t][r]);
            }
        }
    }
};

struct Float32 {
    static constexpr int GROUP = REGISTERS == 16 ? 6 : 8;
    struct Input {
        float values[BLOCK];
    };
    struct Weights {
        Floats values[BLOCK];
    };
    using Stored = Weights;

    static void convert(const float* x, Input& input) { std::memcpy(input.values, x, sizeof input.values); }

    template <int R, int T>
    static INLINE void multiply(const Weights* w, const Input* x, Floats (*sums)[R]) {
        // Each half has its own sum, so that a lone token does not wait on one long chain of additions.
        UNROLL for (int half = 0; half < BLOCK; half += BLOCK / 2) {
            Floats dots[T][R] = {};
            auto add = [&](int j) INLINED {
                UNROLL for (int t = 0; t < T; t++) {
                    Floats one = splat(x[t].values[j]);
                    UNROLL for (int r = 0; r < R; r++) dots[t][r] = fma(w[r].values[j], one, dots[t][r]);
                }
            };
            if constexpr (R == 1) {
                UNROLL for (int j = 0; j < BLOCK / 2; j++) add(half + j);
            } else {  // unrolled, GCC would finish one sum before the next, and spill the operands
                _Pragma("GCC unroll 1") for (int j = half; j < half + BLOCK / 2; j++) add(j);
            }
            UNROLL for (int t = 0; t < T; t++) { UNROLL for (int r = 0; r < R; r++) sums[t][r] += dots[t][r]; }
        }
    }
};

}  // namespace unspool
