// Integer dot products with VNNI. In each lane, `dot` adds two weights times two inputs, all of 16 bits, to a sum.

typedef int16_t Code;

INLINE Ints dot(Ints sum, Words weights, Words inputs) {
    asm(VNNI_PREFIX "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
}

INLINE int start_at(int low, int high) { return low + high; }
INLINE Ints finished(Ints sum) { return sum; }
