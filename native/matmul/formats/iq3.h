// IQ3_XXS and IQ3_S: an F16 factor, and 64 bytes that each pick four weights from a grid.
#pragma once

#include "matmul/grid.h"

namespace unspool {

// A block from its eight indices, with a ninth bit for each in `top` if BITS is 1. `signs` gives those of the first or
// the last 16 weights.
template <int NUMBER, int BITS, class Arithmetic, class Signs>
INLINE auto iq3_block(const std::array<int, 8>& levels, const Ints* indices, Ints top, Signs signs, Floats scale) {
    typename Arithmetic::Weights w;
    w.scales[0] = scale;
    UNROLL for (int last = 0; last < 2; last++) {
        Ints entries[2];  // for indices 0 and 2 of the four, and for 1 and 3
        UNROLL for (int odd = 0; odd < 2; odd++) {
            Ints two = shift_right(indices[last], 8 * odd) & 0x00FF00FF;
            entries[odd] = grid_entries<NUMBER, BITS>(two, top, 4 * last + odd, 4 * last + odd + 2);
        }
        auto ranks = [&](int j) INLINED { return shift_right(entries[j / 2], j % 2 * 4); };
        signed_codes<Arithmetic>(levels, ranks, signs(last), w.codes + 4 * last);
    }
    return w;
}

// IQ3_XXS goes on with a word for each block: four times seven signs, and a scale.
template <>
struct Format<18> {
    using Arithmetic = InGridOrder<AnyByte<1>>;
    static constexpr int WEIGHTS = 256, BYTES = 98;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        Ints indices[16], rest[8];
        Floats factor = low_half(rows.word(0)) * 0.5f;
        rows.words(2, indices), rows.words(66, rest);
        for (int block = 0; block < 8; block++) {
            Floats scale = (field(rest[block], 28, 15) + 0.5f) * factor;
            auto signs = [&](int last) INLINED { return signs_in_fields(rest[block], last); };
            use(iq3_block<18, 0, Arithmetic>({4, 12, 20, 28, 36, 44, 52, 62}, indices + 2 * block, Ints{}, signs,
                                             scale));
        }
    }
};

// IQ3_S goes on with each index's ninth bit, each weight's sign, and a nibble for each block's scale.
template <>
struct Format<21> {
    using Arithmetic = InGridOrder<std::conditional_t<WIDE_BYTE_SUMS, AnyByte<1>, Int8<16, 1, false>>>;
    static constexpr int WEIGHTS = 256, BYTES = 110;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        Ints indices[16], top[4], signs[8], scales = rows.word(BYTES - 16, 3);
        Floats factor = low_half(rows.word(0)) * 2;
        rows.words(2, indices), rows.words(66, top), rows.words(74, signs);
        for (int block = 0; block < 8; block++) {
            Floats scale = (field(scales, 4 * block, 15) + 0.5f) * factor;
            auto own = [&](int last) INLINED { return two_bytes(signs[block], last); };
            use(iq3_block<21, 1, Arithmetic>({1, 3, 5, 7, 9, 11, 13, 15}, indices + 2 * block,
                                             shift_right(top[block / 4], block % 4 * 8), own, scale));
        }
    }
};

}  // namespace unspool
