template <class Matrix> INLINE void unpack(const Matrix& matrix, int output, int input, Panel& panel, int v) {
    Floats scales = matrix.scales_at(output, input);
    for (int k = 0; k < within<Matrix::INPUTS, TILE_INPUTS>(input); k += 4 * LANES) {
        Words square[LANES];
        load_stored(square, matrix, output, input + k);
        for (int i = 0; i < LANES; i++)
            UNROLLED for (int byte = 0; byte < 4; byte++)
                panel.weights[k + 4 * i + byte][v] = value_of(Word{}, square[i] >> 8 * byte) * scales;
    }
}

// Returns the unscaled weights of one output, for LANES inputs.
template <class Matrix> INLINE Floats values_along(const Matrix& matrix, int output, int input) {
    return load_floats<Matrix::INPUT_STRIDE>(matrix.address(output, input), within<Matrix::INPUTS, LANES>(input));
}
