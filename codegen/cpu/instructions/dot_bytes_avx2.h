// Integer dot products without VNNI. In each lane, `dot` adds four unsigned weights times four signed inputs to a sum.
// A lane holds its sum as two halves of 16 bits, which may wrap on the way. They end in range, since each takes at most
// 16 products of a weight from -16 to 16 and an input from -127 to 127.

typedef int8_t Code;

INLINE Ints dot(Ints sum, Words weights, Words inputs) {
    Words pairs;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(weights), "v"(inputs));
    return sum;
}

// Returns a lane that starts a sum at `low + high`, the shares of each lane's first two products and of its last two.
INLINE int start_at(int low, int high) { return uint32_t(high) << 16 | uint16_t(low); }

INLINE Ints finished(Ints sum) {
    Ints result;
    asm("vpmaddwd %2, %1, %0" : "=v"(result) : "v"(sum), "vm"(Ints{} + 0x00010001));
    return result;
}
