// The one-byte types of quantised weights, scales and zero points. `value_of` decodes the low byte of each lane.

struct E4M3 { uint8_t bits; };
struct E8M0 { uint8_t bits; };

INLINE Floats value_of(int8_t, Words codes) { return from_ints((Ints)(codes << 24) >> 24); }

INLINE Floats value_of(E4M3, Words codes) {
    // Read as a normal number, a subnormal code has 2^-7 added and its fraction halved. Undoing that gives the lesser
    // of the two only for those codes. No subnormal float arises, which would be slow or flushed.
    Floats normal = (Floats)(((codes & 0x7f) << 20) + (120 << 23)), subnormal = normal * 2 - 0x1p-6f;
    return (Floats)((Words)select(subnormal < normal, subnormal, normal) | (codes << 24 & 0x80000000));
}

INLINE Floats value_of(E8M0, Words codes) {
    Words bits = (codes & 0xff) << 23;
    return (Floats)((bits == 0) | (bits == 0x7f800000) ? bits | 0x400000 : bits);  // 2^-127, and NaN
}

template <long STRIDE, class Byte> INLINE Floats load_floats(const Byte* from, int count) {
    return value_of(Byte{}, widen(load<Octets, STRIDE>(from, count)));
}
