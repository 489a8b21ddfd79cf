// The types that tensors hold. `load_floats` reads `count` of them, STRIDE apart, and `store_floats` writes `count`.

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

// Rounds each lane to the nearest bf16, which is then its high half.
INLINE Words round_to_bf16(Floats x) {
    Words bits = (Words)x;
    return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

// Reads 16-bit elements. A stride of 2 is quick too, since gate and up may alternate.
template <long STRIDE, class T> INLINE Words load_halves(const T* from, int count) {
    if (STRIDE == 2 && count > LANES) return read<Words>(from) & 0xffff;
    return widen(load<Halves, STRIDE>(from, count));
}

template <long STRIDE> INLINE Floats load_floats(const float* from, int count) { return load<Floats, STRIDE>(from, count); }
template <long STRIDE> INLINE Floats load_floats(const BFloat16* from, int count) {
    return (Floats)(load_halves<STRIDE>(from, count) << 16);
}
template <long STRIDE> INLINE Floats load_floats(const Float16* from, int count) {
    if (STRIDE == 1) return from_fp16(load<Halves, 1>(from, count));
    return from_fp16(__builtin_convertvector(load_halves<STRIDE>(from, count), Halves));
}

INLINE void store_floats(float* to, Floats x, int count) { store(to, x, count); }
INLINE void store_floats(Float16* to, Floats x, int count) { store(to, to_fp16(x), count); }
INLINE void store_floats(BFloat16* to, Floats x, int count) {
    store(to, __builtin_convertvector(round_to_bf16(x) >> 16, Halves), count);
}

INLINE Floats rounded_as(float, Floats x) { return x; }
INLINE Floats rounded_as(Float16, Floats x) { return from_fp16(to_fp16(x)); }
INLINE Floats rounded_as(BFloat16, Floats x) { return (Floats)round_to_bf16(x); }
