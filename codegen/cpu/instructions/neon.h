// Conversions and table look-ups, with NEON.

INLINE Words widen(Halves x) {
    Words result;
    asm("uxtl %0.4s, %1.4h" : "=w"(result) : "w"(x));
    return result;
}

INLINE Words widen(Octets x) { return Words{x[0], x[1], x[2], x[3]}; }

INLINE Floats from_fp16(Halves x) {
    Floats result;
    asm("fcvtl %0.4s, %1.4h" : "=w"(result) : "w"(x));
    return result;
}

INLINE Halves to_fp16(Floats x) {
    Halves result;
    asm("fcvtn %0.4h, %1.4s" : "=w"(result) : "w"(x));
    return result;
}

// Replaces each byte of `indices`, from 0 to 15, by that byte of `table`.
INLINE Words look_up_bytes(Words table, Words indices) {
    Words result;
    asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(result) : "w"(table), "w"(indices));
    return result;
}

// Returns the entries of a table that the low four bits of each lane name.
INLINE Floats look_up(const float (&table)[16], Words indices) {
    indices &= 15;
    return Floats{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}
