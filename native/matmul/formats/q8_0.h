// Q8_0: an F16 scale, and 32 signed bytes.
#pragma once

#include "matmul/format.h"

namespace unspool {

template <>
struct Format<8> {
    using Arithmetic = std::conditional_t<SIGNED_CODES, Int8<0, 1, false>, Int16>;
    static constexpr int WEIGHTS = 32, BYTES = 34;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        Arithmetic::Weights w;
        w.scales[0] = rows.leading_half();
        rows.words(2, w.codes);
        use(w);
    }
};

}  // namespace unspool
