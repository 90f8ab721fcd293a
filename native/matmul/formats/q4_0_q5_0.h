// Q4_0 and Q5_0: an F16 scale; for Q5_0 each weight's fifth bit; 16 bytes with weight i low and weight 16 + i high.
#pragma once

#include "matmul/format.h"

namespace unspool {

template <int BITS>
struct Nibbles {
    using Arithmetic = Int8<1 << (BITS - 1), 1, false>;
    static constexpr int WEIGHTS = 32, BYTES = 2 + 4 * BITS;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        typename Arithmetic::Weights w;
        Ints low[4], fifth[4];
        w.scales[0] = rows.leading_half();
        rows.words(BYTES - 16, low);
        if (BITS == 5) rows.words(2, fifth);
        UNROLL for (int j = 0; j < 8; j++) {
            w.codes[j] = byte_bits(low[j % 4], j / 4 * 4, 15);
            // The product moves bit i of four to bit 4 of byte i.
            if (BITS == 5) w.codes[j] |= (Ints)(((Unsigned)fifth[0] >> 4 * j & 15) * 0x02040810) & 0x10101010;
        }
        use(w);
    }
};

template <>
struct Format<2> : Nibbles<4> {};
template <>
struct Format<6> : Nibbles<5> {};

}  // namespace unspool
