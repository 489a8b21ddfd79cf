// Reading weights. `unpack` fills vector `v` of a panel with the weights of LANES outputs, from `output` on, for the
// inputs from `input` on.

// Reads a vector from the rows of LANES outputs, and transposes them, so that each output has one lane of all vectors.
// An output past the matrix's end repeats the last.
template <class Matrix, class Load> INLINE void load_square(Words (&square)[LANES], int output, Load load_row) {
    int outputs = within<Matrix::OUTPUTS, LANES>(output);
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = load_row(lesser(i, outputs - 1) * Matrix::OUTPUT_STRIDE);
    transpose(square);
}

// Reads a square of the weights as they are stored, which are not packed: 32 bits of each output in each vector.
template <class Matrix> INLINE void load_stored(Words (&square)[LANES], const Matrix& matrix, int output, int input) {
    auto first = matrix.address(output, input);
    int count = within<Matrix::INPUTS, sizeof(Words) / sizeof *first>(input);
    load_square<Matrix>(square, output, [&](long offset) { return load<Words, Matrix::INPUT_STRIDE>(first + offset, count); });
}
