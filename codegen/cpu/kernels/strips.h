// A thread's share of a matmul is a strip: up to STRIP neighbouring outputs of one expert, for up to STRIP_ROWS rows.
// It unpacks one tile of weights at a time into a panel, which stays in the L1 cache while all rows are multiplied by
// it. Every output is summed in the same order, whatever the rows and the threads, so results repeat to the bit.

struct Strip {
    int first, outputs;
};

// Cuts SIZE outputs into equal strips of whole groups of 32, and into at least `wanted` strips if it can.
template <int SIZE> struct Strips {
    int width, count;

    explicit Strips(int wanted) {
        width = 32 * ceil_div(ceil_div(SIZE, 32), greater(wanted, ceil_div(SIZE, STRIP)));
        count = ceil_div(SIZE, width);
    }
    Strip operator[](int index) const { return {index * width, lesser(width, SIZE - index * width)}; }
};

// Returns how many of `count` rows to take at a time, so that the parts are even.
INLINE int rows_at_a_time(int count) { return ceil_div(count, ceil_div(count, STRIP_ROWS)); }

// The results for a strip, a tile of outputs after another.
struct Sums {
    Floats (*vectors)[VECTORS];
    int rows;

    // Returns a row's results for LANES outputs, which are counted from the strip's first.
    Floats at(int row, size_t output) const {
        return vectors[output / TILE_OUTPUTS * rows + row][output / LANES % VECTORS];
    }
};

// Room for `count` strips' results, in a call in which no expert has more than `rows` rows.
struct SumsBuffer {
    size_t size;
    Buffer<Floats[VECTORS]> memory;

    SumsBuffer(int count, size_t rows)
        : size(STRIP / TILE_OUTPUTS * lesser<size_t>(rows, STRIP_ROWS)), memory(count * size) {}
    Sums operator[](int index) const { return {memory + index * size}; }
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
using PrefetcherOf = Prefetcher<Matrix::HAS_ROWS ? TILE_OUTPUTS : TILE_INPUTS,
                                (Matrix::HAS_ROWS ? TILE_INPUTS : TILE_OUTPUTS) * Matrix::BITS / 8>;

template <class Matrix> __attribute__((noinline))
void unpack_tile(const Matrix& matrix, int output, int input, Panel& panel, PrefetcherOf<Matrix>& coming) {
    _Pragma("GCC unroll 1") for (int v = 0; v < VECTORS; v++) {
        UNROLLED for (int i = 0; i < 4 / VECTORS; i++) coming.fetch_eighth();
        int own = output + v * LANES;  // a vector past the matrix's end repeats the first
        unpack(matrix, own < Matrix::OUTPUTS ? own : output, input, panel, v);
    }
}

template <int ROWS, class Coming>
INLINE void multiply_rows(const Panel& panel, const Inputs* const* rows, int count, int input, int depth,
                          Floats (*sums)[VECTORS], Coming& coming) {
    for (; count >= ROWS; count -= ROWS, rows += ROWS, sums += ROWS)
        multiply_tile<ROWS>(panel, rows, input, depth, sums, coming);
    if constexpr (ROWS > 1)
        if (count) multiply_rows<ROWS - 1>(panel, rows, count, input, depth, sums, coming);
}

// Walks over a strip's tiles. It takes `together` inputs for each tile of outputs in turn, and then the next inputs.
template <int INPUTS> struct Walk {
    int tiles, together;
    int tile = 0, input = 0, first_input = 0, laps = 0;

    INLINE void advance() {
        if ((input += TILE_INPUTS) < lesser(first_input + together, INPUTS)) return;
        if (++tile == tiles) tile = 0, first_input += together;
        if (first_input >= INPUTS) first_input = 0, laps++;
        input = first_input;
    }
};

// Sets `sums` to `count` rows times a strip of a matrix. It ends by prefetching the same strip of the matrix `next`.
template <class Matrix, class Next>
void multiply_strip(const Matrix& matrix, const Next& next, Strip strip, const Inputs* const* rows, int count,
                    Sums& sums) {
    // With few rows, the order is the one in which memory delivers fastest. With many, the rows stay in the cache.
    constexpr int FASTEST = Matrix::LIES_BY_OUTPUT ? Matrix::INPUTS : Matrix::HAS_ROWS ? 4 * TILE_INPUTS : TILE_INPUTS;
    int together = count > FEW_ROWS ? TILE_INPUTS : FASTEST;
    Walk<Matrix::INPUTS> now = {ceil_div(strip.outputs, TILE_OUTPUTS), together}, later = now;
    for (int i = 0; i < TILES_AHEAD; i++) later.advance();
    constexpr long STRIDE = Matrix::HAS_ROWS ? Matrix::OUTPUT_STRIDE : Matrix::INPUT_STRIDE;
    PrefetcherOf<Matrix> coming = {STRIDE * sizeof *matrix.address(0, 0)};
    coming.add(matrix.address(strip.first, 0));  // so that the first step has two tiles
    auto look_ahead = [&](const auto& source) {
        source.prefetch_scales(strip.first + later.tile * TILE_OUTPUTS, later.input);
        coming.add(source.address(strip.first + later.tile * TILE_OUTPUTS, later.input));
    };

    sums.rows = count;
    __builtin_memset(sums.vectors, 0, sizeof sums.vectors[0] * now.tiles * count);
    Panel panel;
    for (; now.laps == 0; now.advance(), later.advance()) {
        later.laps == 0 ? look_ahead(matrix) : look_ahead(next);
        unpack_tile(matrix, strip.first + now.tile * TILE_OUTPUTS, now.input, panel, coming);
        int depth = within<Matrix::INPUTS, TILE_INPUTS>(now.input);
        multiply_rows<TILE_ROWS>(panel, rows, count, now.input, depth, sums.vectors + now.tile * count, coming);
    }
}
