// What GGUF's weight formats share. Each header in formats/ specialises `Format`, and is built in without being listed.
#pragma once

#include "matmul/arithmetic.h"

namespace unspool {

// By the type's number in GGUF files. A format names its `Arithmetic` and the size of its unit in `WEIGHTS` and
// `BYTES`. Its `unpack` reads one unit of LANES rows in place, from the mapped file, and calls `use` for each block of
// 32 weights.
template <int NUMBER>
struct Format {
    static constexpr int WEIGHTS = 0;  // not covered
};

// The same place in LANES evenly spaced rows.
class Rows {
  public:
    // Only every fourth row has a pointer. Left to itself the compiler keeps one for each, and runs out of registers.
    INLINE Rows(const char* first, size_t stride) : stride_(stride) {
        UNROLL for (int quad = 0; quad < LANES / 4; quad++) {
            quads_[quad] = first + 4 * quad * stride;
            asm("" : "+r"(quads_[quad]));
        }
    }
    INLINE const char* operator[](int row) const { return quads_[row / 4] + row % 4 * stride_; }

    // The N 32-bit words from `offset` on, with a row in each lane.
    template <int N>
    INLINE void words(size_t offset, Ints (&out)[N]) const {
        UNROLL for (int j = 0; j < N; j += 4) {
            transpose([&](int row) INLINED { return (*this)[row] + offset + 4 * j; }, out + j);
        }
    }
    // The F16 number at the unit's start.
    INLINE Floats leading_half() const {
        Ints head[4];
        Floats low, high;
        words(0, head);
        split_halves(head[0], low, high);
        return low;
    }

  private:
    const char* quads_[LANES / 4];
    size_t stride_;
};

// In each byte, the bits of `mask` after a shift to the right.
INLINE Ints byte_bits(Ints x, int shift, int mask) { return shift_right(x, shift) & (mask * 0x01010101); }

}  // namespace unspool
