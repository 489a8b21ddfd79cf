// Integer dot products without VNNI. In each lane, `dot` adds two weights times two inputs, all of 16 bits, to a sum.

typedef int16_t Code;

INLINE Ints dot(Ints sum, Words weights, Words inputs) {
    Ints pairs;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(weights), "v"(inputs));
    return sum;
}

INLINE int start_at(int low, int high) { return low + high; }
INLINE Ints finished(Ints sum) { return sum; }
