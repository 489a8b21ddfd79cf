// Vectors, as GCC and Clang define them. A lane has 32 bits. No intrinsics' header is used: one takes a second to parse.

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));  // 16 bits for each lane
typedef uint8_t Octets __attribute__((vector_size(LANES)));       // 8 bits for each lane

template <class T> constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T greater(T a, T b) { return a < b ? b : a; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Counts the elements of an axis that lie in [at, at + STEP). It is a constant if STEP divides the axis.
template <int SIZE, int STEP> INLINE int within(int at) { return SIZE % STEP == 0 ? STEP : lesser(STEP, SIZE - at); }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats splat(Floats x) { return x; }
INLINE Floats from_ints(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }
INLINE Floats select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }

constexpr int same_lane(int lane) { return lane; }
constexpr Ints LANE_NUMBERS = {EACH_LANE(same_lane)};

template <class Function> INLINE Floats for_lanes(Function function) {
    Floats result;
    for (int lane = 0; lane < LANES; lane++) result[lane] = function(lane);
    return result;
}

// Reads a value that need not be aligned.
template <class T> INLINE T read(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class Vector, long STRIDE, class T> __attribute__((noinline)) Vector load_slowly(const T* from, int count) {
    Vector vector = {};
    for (int i = 0; i < count; i++) __builtin_memcpy((char*)&vector + i * sizeof(T), from + i * STRIDE, sizeof(T));
    return vector;
}

// Fills a vector with `count` elements that lie STRIDE apart, and then with zeros. It reads nothing else.
template <class Vector, long STRIDE, class T> INLINE Vector load(const T* from, int count) {
    constexpr int FULL = sizeof(Vector) / sizeof(T);
    if (__builtin_constant_p(count) && count == 1) {
        Vector vector = {};
        __builtin_memcpy(&vector, from, sizeof(T));
        return vector;
    }
    return STRIDE == 1 && count >= FULL ? read<Vector>(from) : load_slowly<Vector, STRIDE>(from, lesser(count, FULL));
}

// Writes a vector's first `count` elements.
template <class T, class Vector> INLINE void store(T* to, Vector vector, int count) {
    if (count * sizeof(T) >= sizeof vector) __builtin_memcpy(to, &vector, sizeof vector);
    else __builtin_memcpy(to, &vector, count * sizeof(T));
}

// Gives each lane the element number PICK(lane) of `a` and `b` joined.
template <int (*PICK)(int)> INLINE Words shuffle(Words a, Words b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, EACH_LANE(PICK));
#else
    return __builtin_shuffle(a, b, Ints{EACH_LANE(PICK)});
#endif
}

// Picks that interleave the low or high halves of two vectors: within each 128 bits, and in pieces of 128 bits.
template <int HIGH> constexpr int zip_lanes(int lane) { return lane % 2 * LANES + lane / 4 * 4 + 2 * HIGH + lane % 4 / 2; }
template <int HIGH> constexpr int zip_pieces(int lane) {
    return lane / 4 % 2 * LANES + HIGH * LANES / 2 + lane / 8 * 4 + lane % 4;
}

// Transposes a square of lanes, in log2(LANES) rounds of shuffles.
INLINE void transpose(Words (&rows)[LANES]) {
    Words next[LANES];
    UNROLLED for (int size = 1; size < 4; size *= 2) {
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            int first = i / 4 * 4 + i % 4 / 2;
            next[i] = shuffle<zip_lanes<0>>(rows[first], rows[first + 2]);
            next[i + 1] = shuffle<zip_lanes<1>>(rows[first], rows[first + 2]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
    UNROLLED for (int size = 4; size < LANES; size *= 2) {
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            next[i / 4 * 8 + i % 4] = shuffle<zip_pieces<0>>(rows[i], rows[i + LANES / 2]);
            next[i / 4 * 8 + i % 4 + 4] = shuffle<zip_pieces<1>>(rows[i], rows[i + LANES / 2]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}
