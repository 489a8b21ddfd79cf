// In each lane, `dot` adds two weights times two inputs, all in bf16, to a sum.

INLINE Floats dot(Floats sum, Words weights, Words inputs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
}
