// GGUF's weight formats. Each names its arithmetic, the size of its unit in weights and in bytes, and unpacks one unit
// of LANES rows, calling `use` for each block of 32 weights in order. Weights are read in place, from the mapped file.
#pragma once

#include "matmul/arithmetic.h"

namespace unspool {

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

struct F32 {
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

struct F16 {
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

// An F16 scale, and 32 signed bytes.
struct Q8_0 {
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

// Q4_0 and Q5_0: an F16 scale; for Q5_0 each weight's fifth bit; 16 bytes with weight i low and weight 16 + i high.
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

// Q4_K and Q5_K: F16 factors for scales and for minima; eight of each in 6 bits; for Q5_K 32 bytes with block b's fifth
// bits at bit b; then 32 bytes for each two blocks, the first in the low nibbles.
template <int BITS>
struct KNibbles {
    static constexpr int ZERO = BITS == 5 ? 16 : 0;
    using Arithmetic = Int8<ZERO, 1, true>;
    static constexpr int WEIGHTS = 256, BYTES = 16 + 32 * BITS;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        Ints head[4], fifth[8];
        Floats scale_factor, minimum_factor;
        rows.words(0, head);
        split_halves(head[0], scale_factor, minimum_factor);
        if (BITS == 5) rows.words(16, fifth);
        // A byte for each of four blocks. Blocks 4 to 7 keep their top two bits above those of blocks 0 to 3.
        Ints scales[] = {byte_bits(head[1], 0, 63), byte_bits(head[3], 0, 15) | byte_bits(head[1], 2, 48)};
        Ints minima[] = {byte_bits(head[2], 0, 63), byte_bits(head[3], 4, 15) | byte_bits(head[2], 2, 48)};
        for (int pair = 0; pair < 4; pair++) {
            Ints low[8];
            rows.words(BYTES - 128 + 32 * pair, low);
            UNROLL for (int second = 0; second < 2; second++) {
                int block = 2 * pair + second;
                typename Arithmetic::Weights w;
                w.scales[0] = to_floats(shift_right(scales[pair / 2], block % 4 * 8) & 63) * scale_factor;
                w.offset = to_floats(shift_right(minima[pair / 2], block % 4 * 8) & 63) * -minimum_factor;
                if (ZERO) w.offset = fma(w.scales[0], splat(float(ZERO)), w.offset);
                UNROLL for (int j = 0; j < 8; j++) {
                    w.codes[j] = byte_bits(low[j], 4 * second, 15);
                    if (BITS == 5) w.codes[j] |= shift_left(byte_bits(fifth[j], block, 1), 4);
                }
                use(w);
            }
        }
    }
};

// 128 bytes of low nibbles; 64 bytes of top two bits; a signed byte as the scale of each 16 weights; an F16 factor.
struct Q6_K {
    using Arithmetic = Int8<32, 2, false>;
    static constexpr int WEIGHTS = 256, BYTES = 210;
    template <class Use>
    static INLINE void unpack(Rows rows, Use use) {
        Ints scales[4], tail[4];
        Floats unused, factor;
        rows.words(192, scales);
        rows.words(BYTES - 16, tail);
        split_halves(tail[3], unused, factor);
        for (int half = 0; half < 2; half++) {
            Ints low[2][8], top[8];
            rows.words(64 * half, low[0]);
            rows.words(64 * half + 32, low[1]);
            rows.words(128 + 32 * half, top);
            UNROLL for (int block = 0; block < 4; block++) {
                Arithmetic::Weights w;
                UNROLL for (int part = 0; part < 2; part++) {
                    Ints scale = shift_left(scales[2 * half + block / 2], 24 - 16 * (block % 2) - 8 * part) >> 24;
                    w.scales[part] = to_floats(scale) * factor;
                }
                UNROLL for (int j = 0; j < 8; j++) {
                    Ints raised = block < 2 ? shift_left(top[j], 4 - 2 * block) : shift_right(top[j], 2 * block - 4);
                    w.codes[j] = byte_bits(low[block % 2][j], block / 2 * 4, 15) | byte_bits(raised, 0, 48);
                }
                use(w);
            }
        }
    }
};

}  // namespace unspool
