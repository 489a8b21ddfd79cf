// An output's weights in a tile become 16-bit integers, in units of at most 2^-14 of the largest of them. Those whose
// exponent is within 11 of its exponent are exact, and the others are off by less than one unit.

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef int8_t SignedBytes __attribute__((vector_size(4 * LANES)));
typedef uint16_t Pairs __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

INLINE Bytes greatest(Bytes a, Bytes b) { return a > b ? a : b; }
INLINE Bytes least(Bytes a, Bytes b) { return a < b ? a : b; }

template <class Matrix> INLINE void unpack(const Matrix& matrix, int output, int input, Panel& panel, int v) {
    int depth = ceil_div(within<Matrix::INPUTS, TILE_INPUTS>(input), 4 * LANES) * 4 * LANES;
    Words own = (Words)(LANE_NUMBERS % 4 * 0x04040404);
    Bytes codes[TILE_INPUTS / 4], top = Bytes{} + 0x10;  // doubling a code leaves its exponent in the high four bits
    for (int k = 0; k < depth; k += 4 * LANES) {
        Words square[LANES];
        load_stored(square, matrix, output, input + k);
        UNROLLED for (int i = 0; i < LANES; i++) {
            // A lane's first two weights go to its even bytes, and its last two to its odd bytes.
            Bytes four = codes[k / 4 + i] = (Bytes)look_up_bytes(square[i], own + 0x03010200);
            top = greatest(top, four + four);
        }
    }
    top = greatest(top, (Bytes)look_up_bytes((Words)top, own + 0x01000302));
    top = greatest(top, (Bytes)look_up_bytes((Words)top, own + 0x02030001)) & 0xf0;
    Floats unit = (Floats)((((Words)top >> 28) + 127 - 21) << 23);
    panel.scales[0][v] = matrix.scales_at(output, input) * unit;

    _Pragma("GCC unroll 4") for (int i = 0; i < depth / 4; i++) {
        Bytes doubled = codes[i] + codes[i];
        Bytes size = least(doubled, (doubled & 0x0e) | 0x10);  // twice the significand; a subnormal has no leading 1
        Pairs significands = (Pairs)((SignedBytes)codes[i] < 0 ? -size : size);
        Pairs shifts = (Pairs)(top - greatest(doubled & 0xf0, Bytes{} + 0x10));
        panel.weights[2 * i][v] = (Words)((Shorts)(significands << 10) >> (Shorts)(shifts >> 4 & 15));
        panel.weights[2 * i + 1][v] = (Words)((Shorts)(significands << 2 & 0xfc00) >> (Shorts)(shifts >> 12));
    }
}
