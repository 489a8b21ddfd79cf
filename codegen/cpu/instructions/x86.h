// Conversions and table look-ups, with AVX2 or AVX-512.

INLINE Words widen(Halves x) {
    Words result;
    asm("vpmovzxwd %1, %0" : "=v"(result) : "vm"(x));
    return result;
}

INLINE Words widen(Octets x) {
    Words result;
    asm("vpmovzxbd %1, %0" : "=v"(result) : "m"(x));
    return result;
}

INLINE Floats from_fp16(Halves x) {
    Floats result;
    asm("vcvtph2ps %1, %0" : "=v"(result) : "vm"(x));
    return result;
}

INLINE Halves to_fp16(Floats x) {
    Halves result;
    asm("vcvtps2ph $0, %1, %0" : "=v"(result) : "v"(x));
    return result;
}

// Replaces each byte of `indices`, from 0 to 15, by that byte of the same 128 bits of `table`.
INLINE Words look_up_bytes(Words table, Words indices) {
    Words result;
    asm("vpshufb %2, %1, %0" : "=v"(result) : "v"(table), "v"(indices));
    return result;
}

INLINE Floats permute(Floats table, Words indices) {
    Floats result;
    asm("vpermps %2, %1, %0" : "=v"(result) : "v"(indices), "v"(table));
    return result;
}

// Returns the entries of a table that the low four bits of each lane name.
INLINE Floats look_up(const float (&table)[16], Words indices) {
    Floats low = permute(read<Floats>(table), indices);
    if (LANES == 16) return low;
    return select((Ints)(indices << 28) < 0, permute(read<Floats>(table + 16 - LANES), indices), low);
}
