// Prefetches a coming tile of weights, an eighth at a time. Memory is kept busy only if those eighths are spread over
// both the unpacking and the products of the present tile. The tile is a number of pieces that lie `stride` bytes apart.
struct Prefetcher {
    uintptr_t next, stride;
    int pieces_in_eighth, piece_bytes, eighths_left;

    INLINE void fetch_eighth() {
        if (eighths_left == 0) return;
        eighths_left--;
        for (int piece = 0; piece < pieces_in_eighth; piece++, next += stride) {
            int byte = 0;
            do __builtin_prefetch((void*)(next + byte));
            while ((byte += 64) < piece_bytes);
        }
    }
};
