// Integer dot products with NEON. In each lane, `dot` adds four weights times four inputs, all signed, to a sum.

typedef int8_t Code;

INLINE Ints dot(Ints sum, Words weights, Words inputs) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(inputs));
    return sum;
}

// Returns a lane that starts a sum at `low + high`, the shares of each lane's first two products and of its last two.
INLINE int start_at(int low, int high) { return low + high; }
INLINE Ints finished(Ints sum) { return sum; }
