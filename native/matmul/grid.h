// What the IQ2 and IQ3 formats share. An index picks the magnitudes of four or eight weights from a format's grid, and
// each weight has a bit for its sign.
//
// They are unpacked 16 weights at a time, with eight in each half of a lane. Vector j of their four holds weights w,
// w + 2, w + 8 and w + 10, where w is 0, 1, 4 or 5. In that order one shift lines up all of its ranks, and one its
// signs.
#pragma once

#include "matmul/format.h"
#include "matmul/kernel.h"

namespace unspool {

constexpr int first_weight(int j) { return j % 2 + j / 2 * 4; }

// An arithmetic whose activations are put in that order too.
template <class Arithmetic>
struct InGridOrder : Arithmetic {
    static void convert(const float* x, typename Arithmetic::Input& input) {
        float ordered[BLOCK];
        UNROLL for (int i = 0; i < BLOCK; i++) {
            ordered[i] = x[i / 16 * 16 + first_weight(i / 4 % 4) + i % 2 * 2 + i / 2 % 2 * 8];
        }
        Arithmetic::convert(ordered, input);
    }
};

// The first or the last two bytes of each lane, one in each of its halves.
INLINE Ints two_bytes(Ints x, int last) {
    Ints from = byte_table({0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13}, 2 * last);
    return lookup_bytes(x, from) & 0x00FF00FF;
}

// The entries for an index in each half of a lane. They get the BITS top bits that lie at bits `first` and `second`.
template <int NUMBER, int BITS>
INLINE Ints grid_entries(Ints indices, Ints top, int first, int second) {
    constexpr int MASK = ((1 << BITS) - 1) << 8;
    Ints high = (shift_left(top, 8 - first) & MASK) | (shift_left(top, 24 - second) & MASK << 16);
    return lookup_shorts<256 << BITS>(grids[NUMBER], indices | high);
}

// Seven signs in each half get their eighth, with which the negative weights are even in number.
INLINE Ints with_parity(Ints signs) {
    Ints odd = byte_table({0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0}, 0);
    return signs | lookup_bytes(odd, (signs ^ shift_right(signs, 4)) & 0x000F000F);
}

// The signs of a block's first or last 16 weights, from four fields of seven bits.
INLINE Ints signs_in_fields(Ints fields, int last) {
    Ints two = shift_right(fields, 14 * last);
    return with_parity((two & 0x7F) | (shift_left(two, 9) & 0x7F0000));
}

// Writes the four vectors of codes for 16 weights. The low bits of each byte of `ranks(j)` pick one of the `levels`.
template <class Arithmetic, size_t LEVELS, class Ranks>
INLINE void signed_codes(const std::array<int, LEVELS>& levels, Ranks ranks, Ints signs, Ints* codes) {
    std::array<int, 16> both{};
    UNROLL for (size_t i = 0; i < 8; i++) both[i] = levels[i % LEVELS], both[8 + i] = -levels[i % LEVELS];
    Ints table = byte_table(both, Arithmetic::ZERO), in_bytes = signs | shift_left(signs, 6);
    UNROLL for (int j = 0; j < 4; j++) {
        int bit = first_weight(j);
        Ints sign = bit < 3 ? shift_left(in_bytes, 3 - bit) : shift_right(in_bytes, bit - 3);
        codes[j] = lookup_bytes(table, byte_bits(ranks(j), 0, 7) | byte_bits(sign, 0, 8));
    }
}

}  // namespace unspool
