// Integer dot products with VNNI. In each lane, `dot` adds four unsigned weights times four signed inputs to a sum.

typedef int8_t Code;

INLINE Ints dot(Ints sum, Words weights, Words inputs) {
    asm(VNNI_PREFIX "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
}

// Returns a lane that starts a sum at `low + high`, the shares of each lane's first two products and of its last two.
INLINE int start_at(int low, int high) { return low + high; }
INLINE Ints finished(Ints sum) { return sum; }
