// Grouped matmuls by one quantised matrix, for training and LoRA. All arrays are contiguous.

// Multiplies sorted rows by their experts' matrices. `experts[i]` has the rows from `starts[i]` to `starts[i + 1]`.
template <class Matrix, class MatrixOf>
Status grouped_matmul(MatrixOf matrix_of, const Token* x, const int* experts, const int* starts, int count,
                      Token* out, Team team) {
    constexpr int INPUTS = Matrix::INPUTS, OUTPUTS = Matrix::OUTPUTS;
    int all_rows = starts[count];
    Buffer<Inputs> inputs(all_rows * row_length(INPUTS));
    SumsBuffer all_sums(team.threads, all_rows);
    if (!(inputs && all_sums.memory)) return OUT_OF_MEMORY;

    parallel_for(team, ceil_div(all_rows, 8), [&](int task, int) {
        for (long row = 8 * task; row < lesser(8 * task + 8, all_rows); row++)
            prepare_row<INPUTS>(x + row * INPUTS, inputs + row * row_length(INPUTS));
    });
    Strips<OUTPUTS> strips(ceil_div(4 * team.threads, count));
    parallel_for(team, count * strips.count, [&](int task, int thread) {
        int index = task / strips.count, end = starts[index + 1], step = rows_at_a_time(end - starts[index]);
        Strip strip = strips[task % strips.count];
        Matrix matrix = {matrix_of(experts[index])};
        Sums sums = all_sums[thread];
        for (long first = starts[index]; first < end; first += step) {
            int height = lesser<long>(step, end - first);
            const Inputs* rows[STRIP_ROWS];
            for (int r = 0; r < height; r++) rows[r] = inputs + (first + r) * row_length(INPUTS);
            multiply_strip(matrix, matrix, strip, rows, height, sums);
            for (int r = 0; r < height; r++)
                for (int at = 0; at < strip.outputs; at += LANES) {
                    int output = strip.first + at;
                    store_floats(out + (first + r) * OUTPUTS + output, sums.at(r, at), within<OUTPUTS, LANES>(output));
                }
        }
    });
    return DONE;
}

// Writes one expert's weights as a dense matrix of [outputs, inputs], for torch's own matmul.
template <class Matrix> Status dequantize(const Matrix& matrix, Token* out, Team team) {
    parallel_for(team, ceil_div(Matrix::OUTPUTS, TILE_INPUTS), [&](int task, int) {
        long first = task * TILE_INPUTS;
        Panel panel;
        PrefetcherOf<Transposed<Matrix>> none = {};
        for (int input = 0; input < Matrix::INPUTS; input += TILE_OUTPUTS) {
            unpack_tile(Transposed<Matrix>{matrix}, input, first, panel, none);
            for (int row = 0; row < within<Matrix::OUTPUTS, TILE_INPUTS>(first); row++)
                for (int at = input; at < lesser(input + TILE_OUTPUTS, Matrix::INPUTS); at += LANES) {
                    Floats weights = panel.weights[row][(at - input) / LANES];
                    store_floats(out + (first + row) * Matrix::INPUTS + at, weights, within<Matrix::INPUTS, LANES>(at));
                }
        }
    });
    return DONE;
}
