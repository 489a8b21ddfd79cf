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
template <int ROWS>
void multiply_tile(const Panel& panel, const Inputs* const* rows, int input, int depth, Floats (*sums)[VECTORS]) {
    Floats total[ROWS][VECTORS] = {};
    const BFloat16* x[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) x[r] = (const BFloat16*)rows[r] + input;
    _Pragma("GCC unroll 2") for (long pair = 0; pair < ceil_div(depth, 2); pair++)
        UNROLLED for (int r = 0; r < ROWS; r++) {
            Words inputs = Words{} + read<uint32_t>(x[r] + 2 * pair);
            UNROLLED for (int v = 0; v < VECTORS; v++) total[r][v] = dot(total[r][v], panel.weights[pair][v], inputs);
        }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += total[r][v];
}
