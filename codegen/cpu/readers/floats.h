// Weights of another dtype than the tokens' are rounded to theirs, as autocast would.
template <class Weight> INLINE Floats as_tokens(const Weight*, Floats x) { return rounded_as(Token{}, x); }
INLINE Floats as_tokens(const Token*, Floats x) { return x; }

// Reads rows of any floating dtype.
template <class Matrix, class Weight>
INLINE void unpack_rows(const Matrix& matrix, const Weight*, int output, int input, Panel& panel, int v) {
    for (int k = 0; k < within<Matrix::INPUTS, TILE_INPUTS>(input); k += LANES) {
        const Weight* first = matrix.address(output, input + k);
        Words square[LANES];
        load_square<Matrix>(square, output, [&](long offset) {
            return (Words)load_floats<Matrix::INPUT_STRIDE>(first + offset, within<Matrix::INPUTS, LANES>(input + k));
        });
        UNROLLED for (int i = 0; i < LANES; i++) panel.weights[k + i][v] = as_tokens(first, (Floats)square[i]);
    }
}

// Reads rows of bf16, which are widened after the transposition, so that it moves half as much.
template <class Matrix>
INLINE void unpack_rows(const Matrix& matrix, const BFloat16* type, int output, int input, Panel& panel, int v) {
    for (int k = 0; k < within<Matrix::INPUTS, TILE_INPUTS>(input); k += 2 * LANES) {
        Words square[LANES];
        load_stored(square, matrix, output, input + k);
        UNROLLED for (int i = 0; i < LANES; i++) {
            panel.weights[k + 2 * i][v] = as_tokens(type, (Floats)(square[i] << 16));
            panel.weights[k + 2 * i + 1][v] = as_tokens(type, (Floats)(square[i] & 0xffff0000));
        }
    }
}

template <class Matrix> INLINE void unpack(const Matrix& matrix, int output, int input, Panel& panel, int v) {
    if constexpr (Matrix::HAS_ROWS) {
        unpack_rows(matrix, matrix.weights, output, input, panel, v);
    } else {
        for (int k = 0; k < within<Matrix::INPUTS, TILE_INPUTS>(input); k++) {
            auto from = matrix.address(output, input + k);
            panel.weights[k][v] = as_tokens(from, load_floats<Matrix::OUTPUT_STRIDE>(from, Matrix::OUTPUTS - output));
        }
    }
}
