// Prefetches a coming tile of weights, an eighth at a time. Memory is kept busy only if those eighths are spread over
// both the unpacking and the products of the present tile. The tile is PIECES pieces that lie `stride` bytes apart.
template <int PIECES, int PIECE_BYTES> struct Prefetcher {
    uintptr_t next, stride;
    int eighths_left;

    INLINE void fetch_eighth() {
        if (eighths_left == 0) return;
        uintptr_t from = next;
        UNROLLED for (int piece = 0; piece < PIECES / 8; piece++, from += stride)
            UNROLLED for (int byte = 0; byte < PIECE_BYTES; byte += 64) __builtin_prefetch((void*)(from + byte));
        next = from, eighths_left--;
    }
};
