// Prefetches coming tiles of weights, each of which is PIECES pieces that lie `stride` bytes apart. A core reads memory
// fastest from several pages at once, and without pauses. So this fetches an eighth of a tile at a time, from two tiles
// in turn, and it is called both while the present tile is unpacked and while it is multiplied.
template <int PIECES, int PIECE_BYTES> struct Prefetcher {
    uintptr_t stride, next, other;
    int eighths_left;

    // Takes on a new tile. The next eight calls fetch its first half, and the second half of the one before.
    INLINE void add(const void* tile) { next = other, other = (uintptr_t)tile, eighths_left = 8; }

    INLINE void fetch_eighth() {
        if (eighths_left == 0) return;
        uintptr_t from = next;
        UNROLLED for (int piece = 0; piece < PIECES / 8; piece++, from += stride)
            UNROLLED for (int byte = 0; byte < PIECE_BYTES; byte += 64) __builtin_prefetch((void*)(from + byte));
        next = other, other = from, eighths_left--;
    }
};
