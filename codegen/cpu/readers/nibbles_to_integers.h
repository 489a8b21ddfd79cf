// Each output has 32 words of 16 bits for each 128 inputs. Word w holds the inputs w, w + 32, w + 64 and w + 96.

// Returns a vector that has the same 16 bytes in each 128 bits.
INLINE Words repeated(const uint8_t (&bytes)[16]) {
    Words result;
    UNROLLED for (int lane = 0; lane < LANES; lane++) result[lane] = read<uint32_t>(bytes + lane % 4 * 4);
    return result;
}

// Gathers the low bytes of four words into one lane, and their high bytes into the next.
constexpr uint8_t BYTES_APART[16] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};

template <class Matrix> INLINE void unpack(const Matrix& matrix, int output, int input, Panel& panel, int v) {
    UNROLLED for (int k = 0; k < 128; k += SCALED) panel.scales[k / SCALED][v] = matrix.scales_at(output, input + k) * UNIT;
    Words less_zeros[4] = {};  // for each 32 inputs, 8 less the zero point, in each byte
    if (HAS_ZEROS)
        UNROLLED for (int run = 0; run < 4; run++)
            less_zeros[run] = (Words)to_ints(8 - matrix.zeros_at(output, input + 32 * run)) * 0x01010101;
    UNROLLED for (int first = 0; first < 16; first += LANES) {
        const Word* from = matrix.address(output, input) + 2 * first;
        Words square[LANES];
        load_square<Matrix>(square, output, [&](long offset) {
            Words words = read<Words>(from + offset);
            return PER_LANE == 4 ? look_up_bytes(words, repeated(BYTES_APART)) : words;
        });
        UNROLLED for (int i = 0; i < LANES; i++)
            UNROLLED for (int nibble = 0; nibble < 2; nibble++) {
                Words codes = square[i] >> 4 * nibble & 0x0f0f0f0f;
                Words low = IS_LINEAR ? codes : look_up_bytes(repeated(CODE_BYTES[0]), codes);
                if constexpr (PER_LANE == 4) {
                    int run = i % 2 * 2 + nibble;
                    panel.weights[8 * run + (first + i) / 2][v] = low + less_zeros[run];
                } else {  // the even bytes belong to one run of 32 inputs, and the odd bytes to another
                    Words high = look_up_bytes(repeated(CODE_BYTES[sizeof(Code) - 1]), codes);
                    panel.weights[16 * nibble + first + i][v] = (low & 0x00ff00ff) | (high << 8 & 0xff00ff00);
                    panel.weights[16 * (nibble + 2) + first + i][v] = (low >> 8 & 0x00ff00ff) | (high & 0xff00ff00);
                }
            }
    }
}
