template <class Matrix> INLINE void unpack(const Matrix& matrix, int output, int input, Panel& panel, int v) {
    int depth = within<Matrix::INPUTS, TILE_INPUTS>(input);
    if constexpr (Matrix::HAS_ROWS) {
        for (int k = 0; k < depth; k += 2 * LANES) {
            Words square[LANES];
            load_stored(square, matrix, output, input + k);
            UNROLLED for (int i = 0; i < LANES; i++) panel.weights[k / 2 + i][v] = square[i];
        }
    } else {
        auto column = [&](int k) {
            const BFloat16* from = matrix.address(output, input + k);
            return load_halves<Matrix::OUTPUT_STRIDE>(from, Matrix::OUTPUTS - output);
        };
        for (int k = 0; k < depth; k += 2) panel.weights[k / 2][v] = column(k) | (k + 1 < depth ? column(k + 1) << 16 : Words{});
    }
}
