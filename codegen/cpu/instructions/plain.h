// Conversions and table look-ups, for any CPU.

INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
INLINE Words widen(Octets x) { return __builtin_convertvector(x, Words); }

INLINE Floats from_fp16(Halves x) {
    Words bits = widen(x), size = bits & 0x7fff;
    Floats normal = (Floats)((size << 13) + (112 << 23)), special = (Floats)(size << 13 | 0x7f800000);
    Floats value = select(size < 0x400, from_ints((Ints)size) * 0x1p-24f, select(size < 0x7c00, normal, special));
    return (Floats)((Words)value | (bits & 0x8000) << 16);
}

INLINE Halves to_fp16(Floats x) {
    Words size = (Words)x & 0x7fffffff;
    Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;  // the sum's last bit is worth 2^-24
    Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    Words special = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    Words bits = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : special;
    return __builtin_convertvector(bits | ((Words)x >> 16 & 0x8000), Halves);
}

// Returns the entries of a table that the low four bits of each lane name.
INLINE Floats look_up(const float (&table)[16], Words indices) {
    return for_lanes([&](int lane) { return table[indices[lane] & 15]; });
}
