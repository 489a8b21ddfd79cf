// Products in fp32.

// 32 features of one row of a matmul's left operand.
struct Inputs {
    float values[32];

    INLINE void set(const Floats (&x)[32 / LANES]) { __builtin_memcpy(values, x, sizeof values); }
};

// A tile of weights, unpacked so that each lane belongs to one output.
struct Panel {
    Floats weights[TILE_INPUTS][VECTORS];
};

// Adds ROWS rows times a panel to `sums`. The panel holds the `depth` inputs from `input` on.
template <int ROWS, class Coming>
void multiply_tile(const Panel& panel, const Inputs* const* rows, int input, int depth, Floats (*sums)[VECTORS],
                   Coming& coming) {
    Floats total[ROWS][VECTORS] = {};
    const float* x[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) x[r] = (const float*)rows[r] + input;
    for (long first = 0; first < depth; first += TILE_INPUTS / 4) {
        coming.fetch_eighth();
        _Pragma("GCC unroll 2") for (long k = first; k < lesser<long>(first + TILE_INPUTS / 4, depth); k++)
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++) total[r][v] += panel.weights[k][v] * x[r][k];
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += total[r][v];
}
