// Ways to multiply a block of 32 weights by 32 activations: in 8-bit integers, 16-bit integers, or floats.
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
#include <type_traits>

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

// A weight is scale * (code - ZERO), plus an offset if there is one. A block has PARTS of each.
// Without WIDE_BYTE_SUMS, |code - ZERO| may be at most 16 * PARTS.
template <int ZERO_CODE, int PARTS, bool HAS_OFFSET>
struct Int8 {
    static constexpr int ZERO = ZERO_CODE, GROUP = REGISTERS == 16 ? 4 : 6;
    struct Input {
        int32_t codes[8];
        int32_t starts[PARTS];  // -ZERO times the sum of the part's codes
        float scale, totals[PARTS];
    };
    struct Weights {
        Ints codes[8];
        Floats scales[PARTS], offsets[HAS_OFFSET ? PARTS : 0];
    };
    using Stored = Weights;

    static void convert(const float* x, Input& input) {
        Ints codes[BLOCK / LANES], sums[PARTS] = {}, second_pair;
        input.scale = quantize(x, 127, codes);
        UNROLL for (int i = 0; i < BLOCK / LANES; i++) sums[i * LANES * PARTS / BLOCK] += codes[i];
        UNROLL for (int i = 0; i < BLOCK / LANES; i++) store_bytes(input.codes + i * LANES / 4, codes[i]);
        UNROLL for (int lane = 0; lane < LANES; lane++) second_pair[lane] = lane & 2 ? -1 : 0;
        UNROLL for (int part = 0; part < PARTS; part++) {
            int32_t both = sum_of(sums[part]), second = WIDE_BYTE_SUMS ? 0 : sum_of(sums[part] & second_pair);
            input.starts[part] = byte_sum_start(-ZERO * (both - second), -ZERO * second);
            input.totals[part] = float(both) * input.scale;
        }
    }

    template <int R, int T>
    static INLINE void multiply(const Weights* w, const Input* x, Floats (*sums)[R]) {
        UNROLL for (int part = 0; part < PARTS; part++) {
            Ints dots[T][R];
            constexpr int PAIRED = HAS_BYTE_TILES ? T / 2 * 2 : 0;
            if constexpr (PAIRED > 0) multiply_pairs<R, PAIRED>(w, x, part, dots);
            UNROLL for (int t = PAIRED; t < T; t++) {
                UNROLL for (int r = 0; r < R; r++) dots[t][r] = splat(ZERO ? x[t].starts[part] : 0);
            }
            UNROLL for (int i = 0; i < 8 / PARTS; i++) {
                int j = part * 8 / PARTS + i;
                UNROLL for (int t = PAIRED; t < T; t++) {
                    Ints four = splat(x[t].codes[j]);
                    UNROLL for (int r = 0; r < R; r++) dots[t][r] = dot_bytes(dots[t][r], w[r].codes[j], four);
                }
            }
            UNROLL for (int t = 0; t < T; t++) {
                UNROLL for (int r = 0; r < R; r++) {
                    Floats dot = to_floats(byte_sum_total(dots[t][r]));
                    Floats sum = fma(dot, w[r].scales[part] * x[t].scale, sums[t][r]);
                    if constexpr (HAS_OFFSET) sum = fma(w[r].offsets[part], splat(x[t].totals[part]), sum);
                    sums[t][r] = sum;
                }
            }
        }
    }

    // The same integers for two tokens at a time, in half the instructions.
    template <int R, int T, class Vector>
    static INLINE void multiply_pairs(const Weights* w, const Input* x, int part, Vector (*dots)[R]) {
        Vector tiles[T][R] = {};  // for each pair of tokens, the first two rows and then the last two
        UNROLL for (int i = 0; i < 8 / PARTS; i += 2) {
            int j = part * 8 / PARTS + i;
            UNROLL for (int r = 0; r < R; r++) {
                Ints rows[] = {zip_low(w[r].codes[j], w[r].codes[j + 1]), zip_high(w[r].codes[j], w[r].codes[j + 1])};
                UNROLL for (int t = 0; t < T; t++) {
                    const Input* pair = x + t / 2 * 2;
                    tiles[t][r] = dot_byte_tiles(tiles[t][r], rows[t % 2], pair[0].codes + j, pair[1].codes + j);
                }
            }
        }
        UNROLL for (int t = 0; t < T; t += 2) {
            UNROLL for (int r = 0; r < R; r++) {
                dots[t][r] = zip_low_pairs(tiles[t][r], tiles[t + 1][r]) + (ZERO ? x[t].starts[part] : 0);
                dots[t + 1][r] = zip_high_pairs(tiles[t][r], tiles[t + 1][r]) + (ZERO ? x[t + 1].starts[part] : 0);
            }
        }
    }
};

// What the two arithmetics in 16 bits share. `pair(j)` of the weights goes with `codes[j]` of the activations.
template <int PARTS>
struct Pairs {
    static constexpr int GROUP = REGISTERS == 16 ? 4 : 6;
    struct Input {
        int32_t codes[16];
        float scale;
    };
    struct Stored {
        Ints pairs[16];
        Floats scales[PARTS];
        template <class Packed>
        INLINE void operator=(const Packed& packed) {
            UNROLL for (int j = 0; j < 16; j++) pairs[j] = packed.pair(j);
            UNROLL for (int part = 0; part < PARTS; part++) scales[part] = packed.scales[part];
        }
        INLINE Ints pair(int j) const { return pairs[j]; }
    };

    template <int R, int T, class AnyWeights>
    static INLINE void multiply(const AnyWeights* w, const Input* x, Floats (*sums)[R]) {
        UNROLL for (int part = 0; part < PARTS; part++) {
            Ints dots[T][R] = {};
            UNROLL for (int i = 0; i < 16 / PARTS; i++) {
                int j = part * 16 / PARTS + i;
                UNROLL for (int t = 0; t < T; t++) {
                    Ints two = splat(x[t].codes[j]);
                    UNROLL for (int r = 0; r < R; r++) dots[t][r] = dot_shorts(dots[t][r], w[r].pair(j), two);
                }
            }
            UNROLL for (int t = 0; t < T; t++) {
                UNROLL for (int r = 0; r < R; r++) {
                    sums[t][r] = fma(to_floats(dots[t][r]), w[r].scales[part] * x[t].scale, sums[t][r]);
                }
            }
        }
    }
};

// For signed 8-bit weights. Without VNNI their products with 8-bit activations take as many instructions as with 16-bit
// ones, and the wider ones are far nearer to the 32-bit result.
template <int PARTS>
struct Int16 : Pairs<PARTS> {
    static constexpr int ZERO = 0;
    struct Weights {
        Ints codes[8];
        Floats scales[PARTS];
        INLINE Ints pair(int j) const { return j % 2 ? (Ints)((Shorts)codes[j / 2] >> 8) : even_bytes(codes[j / 2]); }
    };

    // Of each four activations, the even pair comes before the odd pair.
    static constexpr int even_then_odd(int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2; }

    static void convert(const float* x, typename Pairs<PARTS>::Input& input) {
        Ints codes[BLOCK / LANES];
        input.scale = quantize(x, 32767, codes);
        UNROLL for (int i = 0; i < BLOCK / LANES; i++) store_shorts(
            input.codes + i * LANES / 2, permute<even_then_odd>(codes[i], std::make_index_sequence<LANES>()));
    }
};

// The quickest arithmetic for codes that fill a signed byte. A format adds its ZERO to them.
template <int PARTS>
using AnyByte = std::conditional_t<WIDE_BYTE_SUMS, Int8<SIGNED_CODES ? 0 : 128, PARTS, false>, Int16<PARTS>>;

// For weights of few digits and a wide range. Like the activations, a block of them is rounded to 14 bits of its
// largest, the most with which 32 products fit in 32 bits. That takes half the instructions of floats.
struct Int14 : Pairs<1> {
    static constexpr float LIMIT = 8191;
    using Weights = Stored;

    static void convert(const float* x, Input& input) {
        Ints codes[BLOCK / LANES];
        input.scale = quantize(x, LIMIT, codes);
        UNROLL for (int i = 0; i < BLOCK / LANES; i++) store_shorts(input.codes + i * LANES / 2, codes[i]);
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
