// Products in integers. Inputs are rounded to 8 bits, with a scale for each 32. An integer sum takes SUMMED products,
// which share their scales. A panel holds each weight plus BIAS, so a sum starts at -BIAS times its inputs' total.

constexpr int PER_LANE = 4 / sizeof(Code);

template <int BY> constexpr int other_lane(int lane) { return lane ^ BY; }
template <int BY> INLINE Ints neighbours(Ints x) { return (Ints)shuffle<other_lane<BY % LANES>>((Words)x, (Words)x); }
INLINE Ints greatest(Ints a, Ints b) { return a > b ? a : b; }

// 32 features of one row of a matmul's left operand.
struct Inputs {
    Code codes[32];
    float scale;  // NaN or infinite if any feature is
    int32_t starts[32 / SUMMED];

    void set(const Floats (&x)[32 / LANES]) {
        Ints top = (Ints)splat(0x1p-120f);  // sizes are compared as integers, among which NaN is the greatest
        UNROLLED for (int v = 0; v < 32 / LANES; v++) top = greatest(top, (Ints)x[v] & 0x7fffffff);
        if (LANES > 8) top = greatest(top, neighbours<8>(top));
        if (LANES > 4) top = greatest(top, neighbours<4>(top));
        top = greatest(top, neighbours<2>(top));
        top = greatest(top, neighbours<1>(top));
        scale = ((Floats)top)[0] * (1.0f / 127);
        float inverse = 127 / ((Floats)top)[0];
        UNROLLED for (int part = 0; part < 32 / SUMMED; part++) {
            Ints total = {};
            UNROLLED for (int v = part * SUMMED / LANES; v < (part + 1) * SUMMED / LANES; v++) {
                // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
                Ints rounded = (Ints)((Words)(x[v] * inverse + 0x1.8p23f) << 24) >> 24;
                typedef Code Codes __attribute__((vector_size(LANES * sizeof(Code))));
                store(codes + v * LANES, __builtin_convertvector(rounded, Codes), LANES);
                total += rounded;
            }
            if (LANES > 8) total += neighbours<8>(total);
            if (LANES > 4) total += neighbours<4>(total);
            total += neighbours<1>(total);
            starts[part] = start_at(-BIAS * total[0], -BIAS * total[2]);
        }
    }
};

// A tile of weights, unpacked so that each lane holds PER_LANE neighbouring weights of one output.
struct Panel {
    Words weights[TILE_INPUTS / PER_LANE][VECTORS];
    Floats scales[TILE_INPUTS / SCALED][VECTORS];
};

// Adds ROWS rows times a panel to `sums`. The panel holds the `depth` inputs from `input` on.
template <int ROWS, class Coming>
void multiply_tile(const Panel& panel, const Inputs* const* rows, int input, int depth, Floats (*sums)[VECTORS],
                   Coming& coming) {
    constexpr bool HAS_ONE_SCALE = SCALED == TILE_INPUTS;
    Floats total[ROWS][VECTORS] = {};
    _Pragma("GCC unroll 1") for (size_t k = 0; k < size_t(depth); k += SUMMED) {
        size_t group = input / 32 + k / 32, first = k % 32;
        if (first == 0) coming.fetch_eighth();
        Ints sum[ROWS][VECTORS];
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sum[r][v] = Ints{} + (BIAS ? rows[r][group].starts[first / SUMMED] : 0);
        UNROLLED for (int i = 0; i < SUMMED / PER_LANE; i++)
            UNROLLED for (int r = 0; r < ROWS; r++) {
                Words inputs = Words{} + read<uint32_t>(rows[r][group].codes + first + i * PER_LANE);
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sum[r][v] = dot(sum[r][v], panel.weights[k / PER_LANE + i][v], inputs);
            }
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                Floats product = from_ints(finished(sum[r][v])) * rows[r][group].scale;
                total[r][v] += HAS_ONE_SCALE ? product : product * panel.scales[k / SCALED][v];
            }
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += HAS_ONE_SCALE ? total[r][v] * panel.scales[0][v] : total[r][v];
}
