// A thread's share of a matmul is a strip: up to STRIP neighbouring outputs of one expert, for up to STRIP_ROWS rows.
// It unpacks one tile of weights at a time into a panel, which stays in the L1 cache while all rows are multiplied by
// it. Every output is summed in the same order, whatever the rows and the threads, so results repeat to the bit.

constexpr int TILE_OUTPUTS = VECTORS * LANES;

struct Strip {
    int first, outputs;
};

// Cuts SIZE outputs into equal strips of whole groups of 32, and into at least `wanted` strips if it can.
template <int SIZE> struct Strips {
    int width, count;

    explicit Strips(int wanted)
        : width(32 * ceil_div(ceil_div(SIZE, 32), greater(wanted, ceil_div(SIZE, STRIP)))), count(ceil_div(SIZE, width)) {}
    Strip operator[](int index) const { return {index * width, lesser(width, SIZE - index * width)}; }
};

// Returns how many of `count` rows to take at a time, so that the parts are even.
INLINE int rows_at_a_time(int count) { return ceil_div(count, ceil_div(count, STRIP_ROWS)); }

// The results for a strip, a tile of outputs after another.
struct Sums {
    Floats vectors[STRIP / TILE_OUTPUTS * STRIP_ROWS][VECTORS];
    int rows;

    // Returns a row's results for LANES outputs, which are counted from the strip's first.
    Floats at(int row, size_t output) const { return vectors[output / TILE_OUTPUTS * rows + row][output / LANES % VECTORS]; }
};

// The length of a row of `Inputs`. It is odd, so that rows do not crowd into a few sets of the cache.
constexpr size_t row_length(int features) { return ceil_div(features, 32) | 1; }

// Converts a row of FEATURES numbers into a matmul's left operand, with zeros at its end.
template <int FEATURES> void prepare_row(const Token* from, Inputs* to) {
    for (int first = 0; first < FEATURES; first += 32) {
        Floats x[32 / LANES] = {};
        UNROLLED for (int v = 0; v < 32 / LANES; v++) {
            int at = first + v * LANES;
            if (FEATURES % 32 == 0 || at < FEATURES) x[v] = load_floats<1>(from + at, within<FEATURES, LANES>(at));
        }
        to[first / 32].set(x);
    }
}

template <class Matrix>
__attribute__((noinline)) void unpack_tile(const Matrix& matrix, int output, int input, long ahead, Panel& panel) {
    _Pragma("GCC unroll 1") for (int v = 0; v < VECTORS; v++) {
        int own = output + v * LANES;  // a vector past the matrix's end repeats the first
        unpack(matrix, own < Matrix::OUTPUTS ? own : output, input, ahead, panel, v);
    }
}

template <int ROWS = TILE_ROWS>
INLINE void multiply_rows(const Panel& panel, const Inputs* const* rows, int count, int input, int depth, Floats (*sums)[VECTORS]) {
    for (; count >= ROWS; count -= ROWS, rows += ROWS, sums += ROWS) multiply_tile<ROWS>(panel, rows, input, depth, sums);
    if constexpr (ROWS > 1)
        if (count) multiply_rows<ROWS - 1>(panel, rows, count, input, depth, sums);
}

// Sets `sums` to `count` rows times a strip of a matrix. It ends by prefetching the same strip of the matrix `next`.
template <class Matrix, class Next>
void multiply_strip(const Matrix& matrix, const Next& next, Strip strip, const Inputs* const* rows, int count, Sums& sums) {
    constexpr int BLOCKS = ceil_div(Matrix::INPUTS, TILE_INPUTS);
    int tiles = ceil_div(strip.outputs, TILE_OUTPUTS), steps = tiles * BLOCKS;
    // With few rows, the weights are read in the order in which they lie. With many, the rows stay in the cache.
    bool by_output = Matrix::LIES_BY_OUTPUT && count <= FEW_ROWS;
    auto tile_of = [&](unsigned step) { return by_output ? step / BLOCKS : step % tiles; };
    auto input_of = [&](unsigned step) { return (by_output ? step % BLOCKS : step / tiles) * TILE_INPUTS; };
    auto prepare = [&](const auto& coming, int step) {
        int output = strip.first + tile_of(step) * TILE_OUTPUTS;
        coming.prefetch_scales(output, input_of(step));
        return (uintptr_t)coming.address(output, input_of(step));
    };

    sums.rows = count;
    __builtin_memset(sums.vectors, 0, sizeof sums.vectors[0] * tiles * count);
    Panel panel;
    for (int step = 0; step < steps; step++) {
        int tile = tile_of(step), output = strip.first + tile * TILE_OUTPUTS, input = input_of(step);
        int later = step + lesser(TILES_AHEAD, steps), depth = within<Matrix::INPUTS, TILE_INPUTS>(input);
        uintptr_t coming = later < steps ? prepare(matrix, later) : prepare(next, later - steps);
        unpack_tile(matrix, output, input, coming - (uintptr_t)matrix.address(output, input), panel);
        multiply_rows(panel, rows, count, input, depth, sums.vectors + tile * count);
    }
}
