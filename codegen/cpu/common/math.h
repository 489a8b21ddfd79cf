// The functions that an activation may call. They keep NaN, as torch's do.
namespace math {

INLINE Floats abs(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
INLINE Floats relu(Floats x) { return select(x < 0.0f, Floats{}, x); }
template <class A, class B> INLINE Floats where(Ints condition, A a, B b) { return select(condition, splat(a), splat(b)); }
template <class A, class B> INLINE Floats maximum(A a, B b) { return where((splat(a) > b) | (splat(a) != a), a, b); }
template <class A, class B> INLINE Floats minimum(A a, B b) { return where((splat(a) < b) | (splat(a) != a), a, b); }

// Writes x as n * log(2) + r, and takes exp(r) from its series. 2^n is applied in halves, so that neither overflows.
inline Floats exp(Floats x) {
    x = select(x > 89.0f, splat(89.0f), select(x < -104.0f, splat(-104.0f), x));
    Floats shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Floats tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    Floats series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * tail)));
    Ints power = (Ints)((Words)shifted - 0x4b400000), half = power >> 1;
    return series * (Floats)((Words)(half + 127) << 23) * (Floats)((Words)(power - half + 127) << 23);
}

// Near zero, a series keeps the digits that a subtraction would lose.
inline Floats expm1(Floats x) {
    Floats tail = 1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720 + x * (1.0f / 5040)));
    return select(abs(x) < 0.3f, x * (1.0f + x * (0.5f + x * (1.0f / 6 + x * tail))), exp(x) - 1.0f);
}

inline Floats tanh(Floats x) {
    Floats less_one = expm1(-2.0f * abs(x)), size = -less_one / (less_one + 2.0f);
    return select(x < 0.0f, -size, size);
}

// Away from zero, this is formula 7.1.26 of Abramowitz and Stegun.
inline Floats erf(Floats x) {
    Floats square = x * x, t = 1.0f / (1.0f + 0.3275911f * abs(x));
    Floats tail = 1.0f / 10 + square * (-1.0f / 42 + square * (1.0f / 216 - square * (1.0f / 1320)));
    Floats series = 1.12837917f * x * (1.0f + square * (-1.0f / 3 + square * tail));
    Floats fit = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    Floats size = 1.0f - t * fit * exp(-square);
    return select(square < 0.25f, series, select(x < 0.0f, -size, size));
}

inline Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
inline Floats silu(Floats x) { return x / (1.0f + exp(-x)); }
inline Floats gelu(Floats x) { return 0.5f * x * (1.0f + erf(x * 0.707106781f)); }
inline Floats gelu_tanh(Floats x) { return x * sigmoid(1.59576912f * x * (1.0f + 0.044715f * x * x)); }

// These are rare in activations, and call the C library for each lane.
inline Floats cos(Floats x) { return for_lanes([&](int lane) { return __builtin_cosf(x[lane]); }); }
inline Floats sin(Floats x) { return for_lanes([&](int lane) { return __builtin_sinf(x[lane]); }); }
inline Floats log(Floats x) { return for_lanes([&](int lane) { return __builtin_logf(x[lane]); }); }
inline Floats log1p(Floats x) { return for_lanes([&](int lane) { return __builtin_log1pf(x[lane]); }); }
inline Floats sqrt(Floats x) { return for_lanes([&](int lane) { return __builtin_sqrtf(x[lane]); }); }

}  // namespace math
