// Products in bf16, two in each lane, with sums in fp32.

// 32 features of one row of a matmul's left operand.
struct Inputs {
    BFloat16 values[32];

    INLINE void set(const Floats (&x)[32 / LANES]) {
        UNROLLED for (int v = 0; v < 32 / LANES; v++) store_floats(values + v * LANES, x[v], LANES);
    }
};

// A tile of weights, unpacked so that each lane holds two neighbouring weights of one output.
struct Panel {
    Words weights[TILE_INPUTS / 2][VECTORS];
};

// Adds ROWS rows times a panel to `sums`. The panel holds the `depth` inputs from `input` on.
template <int ROWS, class Coming>
void multiply_tile(const Panel& panel, const Inputs* const* rows, int input, int depth, Floats (*sums)[VECTORS],
                   Coming& coming) {
    Floats total[ROWS][VECTORS] = {};
    const BFloat16* x[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) x[r] = (const BFloat16*)rows[r] + input;
    for (long first = 0; first < depth; first += TILE_INPUTS / 4) {
        coming.fetch_eighth();
        _Pragma("GCC unroll 2") for (long k = first; k < lesser<long>(first + TILE_INPUTS / 4, depth); k += 2)
            UNROLLED for (int r = 0; r < ROWS; r++) {
                Words inputs = Words{} + read<uint32_t>(x[r] + k);
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    total[r][v] = dot(total[r][v], panel.weights[k >> 1][v], inputs);
            }
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += total[r][v];
}
