// F32 and F16.
#pragma once

#include "matmul/format.h"

namespace unspool {

template <>
struct Format<0> {
    using Arithmetic = Float32;
    static constexpr int WEIGHTS = 32, BYTES = 128;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        Arithmetic::Weights w;
        UNROLL for (int j = 0; j < BLOCK; j += 4) {
            Ints four[4];
            rows.words(4 * j, four);
            UNROLL for (int i = 0; i < 4; i++) w.values[j + i] = (Floats)four[i];
        }
        use(w);
    }
};

template <>
struct Format<1> {
    using Arithmetic = Float32;
    static constexpr int WEIGHTS = 32, BYTES = 64;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        Arithmetic::Weights w;
        UNROLL for (int first = 0; first < BLOCK; first += 16) {
            transpose_halves([&](int i) INLINED { return rows[i] + 2 * first; },
                             [&](int j, Floats x) INLINED { w.values[first + j] = x; });
        }
        use(w);
    }
};

}  // namespace unspool
