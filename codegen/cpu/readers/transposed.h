// The transpose of a quantised matrix, for the backward. Its outputs are the matrix's inputs.
template <class Matrix> struct Transposed {
    static constexpr int OUTPUTS = Matrix::INPUTS, INPUTS = Matrix::OUTPUTS;
    static constexpr long OUTPUT_STRIDE = Matrix::INPUT_STRIDE, INPUT_STRIDE = Matrix::OUTPUT_STRIDE;
    static constexpr int BITS = Matrix::BITS;
    static constexpr bool HAS_ROWS = false, LIES_BY_OUTPUT = false;
    Matrix matrix;

    auto address(int output, int input) const { return matrix.address(input, output); }
    void prefetch_scales(int output, int input) const { matrix.prefetch_scales(input, output); }
};

template <class Matrix>
INLINE void unpack(const Transposed<Matrix>& transposed, int output, int input, Panel& panel, int v) {
    const Matrix& matrix = transposed.matrix;
    for (int first = input; first < input + within<Matrix::OUTPUTS, TILE_INPUTS>(input); first += LANES) {
        Floats scales = matrix.scales_at(first, output), zeros = matrix.zeros_at(first, output);
        for (int i = 0; i < within<Matrix::OUTPUTS, LANES>(first); i++) {
            Floats values = values_along(matrix, first + i, output);
            panel.weights[first - input + i][v] = (HAS_ZEROS ? values - zeros[i] : values) * scales[i];
        }
    }
}
