// Each output has 64 bytes for each 128 inputs, as WORDS words. Word w holds the inputs w, w + WORDS and so on.
constexpr int WORDS = 64 / sizeof(Word), PER_WORD = 2 * sizeof(Word);

template <class Matrix> INLINE void unpack(const Matrix& matrix, int output, int input, Panel& panel, int v) {
    Floats scales[128 / SCALED], zeros[128 / SCALED];
    UNROLLED for (int group = 0; group < 128 / SCALED; group++) {
        scales[group] = matrix.scales_at(output, input + group * SCALED);
        zeros[group] = matrix.zeros_at(output, input + group * SCALED);
    }
    for (int first = 0; first < 16; first += LANES) {
        const Word* from = matrix.address(output, input) + first * 4 / sizeof(Word);
        Words square[LANES];
        load_square<Matrix>(square, output, [&](long offset) { return read<Words>(from + offset); });
        for (size_t i = 0; i < LANES; i++)
            UNROLLED for (size_t nibble = 0; nibble < 8; nibble++) {
                size_t k = nibble % PER_WORD * WORDS + (first + i) * (8 / PER_WORD) + nibble / PER_WORD;
                Floats values = look_up(CODE_VALUES, square[i] >> 4 * nibble);
                panel.weights[k][v] = (HAS_ZEROS ? values - zeros[k / SCALED] : values) * scales[k / SCALED];
            }
    }
}

INLINE Words load_words(const uint8_t* from) { return widen(read<Octets>(from)); }
INLINE Words load_words(const uint16_t* from) { return widen(read<Halves>(from)); }

// Returns the unscaled weights of one output, for LANES inputs.
template <class Matrix> INLINE Floats values_along(const Matrix& matrix, int output, int input) {
    return look_up(CODE_VALUES, load_words(matrix.address(output, input) + input % WORDS) >> input % 128 / WORDS * 4);
}
