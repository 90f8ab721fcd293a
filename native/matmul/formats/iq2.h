// IQ2_XXS, IQ2_XS and IQ2_S: an F16 factor, and indices that each pick eight weights from a grid.
#pragma once

#include "matmul/grid.h"

namespace unspool {

template <int PARTS>
struct Iq2 {
    using Arithmetic = InGridOrder<AnyByte<PARTS>>;
    static constexpr int WEIGHTS = 256;

    // `entries` and `signs` give those of the first or the last 16 weights. `scales` has a nibble for each part.
    template <class Entries, class Signs>
    static INLINE auto block_of(Entries entries, Signs signs, Ints scales, Floats factor) {
        typename Arithmetic::Weights w;
        UNROLL for (int part = 0; part < PARTS; part++) w.scales[part] = (field(scales, 4 * part, 15) + 0.5f) * factor;
        UNROLL for (int last = 0; last < 2; last++) {
            auto ranks = [two = entries(last)](int j) INLINED { return shift_right(two, 2 * j); };
            signed_codes<Arithmetic>(std::array{8, 25, 43, 0}, ranks, signs(last), w.codes + 4 * last);
        }
        return w;
    }
};

// IQ2_XXS has two words for each block: four indices; and four times seven signs, and a scale.
template <>
struct Format<16> : Iq2<1> {
    static constexpr int BYTES = 66;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        Ints words[16];
        Floats factor = low_half(rows.word(0)) * 0.25f;
        rows.words(2, words);
        for (int block = 0; block < 8; block++) {
            Ints indices = words[2 * block], rest = words[2 * block + 1];
            use(block_of([&](int last) INLINED { return lookup_shorts<256>(grids[16], two_bytes(indices, last)); },
                         [&](int last) INLINED { return signs_in_fields(rest, last); }, shift_right(rest, 28), factor));
        }
    }
};

// IQ2_XS has 16 bits for each eight weights, an index of nine and seven signs; and then a nibble for each 16's scale.
template <>
struct Format<17> : Iq2<2> {
    static constexpr int BYTES = 74;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        Ints words[16], tail[4];
        Floats factor = low_half(rows.word(0)) * 0.25f;
        rows.words(2, words), rows.words(BYTES - 16, tail);
        for (int block = 0; block < 8; block++) {
            const Ints* two = words + 2 * block;
            use(block_of([&](int last) INLINED { return lookup_shorts<512>(grids[17], two[last] & 0x01FF01FF); },
                         [&](int last) INLINED { return with_parity(shift_right(two[last], 9) & 0x007F007F); },
                         shift_right(tail[2 + block / 4], block % 4 * 8), factor));
        }
    }
};

// IQ2_S has 32 indices, each weight's sign, two more bits for each index, and a nibble for each 16 weights' scale.
template <>
struct Format<22> : Iq2<2> {
    static constexpr int BYTES = 82;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        Ints indices[8], signs[8], tail[4];
        Floats factor = low_half(rows.word(0)) * 0.25f;
        rows.words(2, indices), rows.words(34, signs), rows.words(66, tail);
        for (int block = 0; block < 8; block++) {
            auto entries = [&, top = shift_right(tail[block / 4], block % 4 * 8)](int last) INLINED {
                return grid_entries<22, 2>(two_bytes(indices[block], last), top, 4 * last, 4 * last + 2);
            };
            use(block_of(
                entries, [&](int last) INLINED { return two_bytes(signs[block], last); },
                shift_right(tail[2 + block / 4], block % 4 * 8), factor));
        }
    }
};

}  // namespace unspool
