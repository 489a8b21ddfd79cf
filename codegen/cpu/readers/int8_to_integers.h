typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

template <class Matrix> INLINE void unpack(const Matrix& matrix, int output, int input, Panel& panel, int v) {
    panel.scales[0][v] = matrix.scales_at(output, input);
    for (int k = 0; k < within<Matrix::INPUTS, TILE_INPUTS>(input); k += 4 * LANES) {
        Words square[LANES];
        load_stored(square, matrix, output, input + k);
        UNROLLED for (int i = 0; i < LANES; i++) {
            if constexpr (PER_LANE == 4) {
                panel.weights[k / 4 + i][v] = square[i] ^ BIAS * 0x01010101u;
            } else {  // each byte goes to the top of 16 bits, and is shifted down with its sign
                Words own = (Words)(LANE_NUMBERS % 4 * 0x04040404);
                panel.weights[k / 2 + 2 * i][v] = (Words)((Shorts)look_up_bytes(square[i], own + 0x01010000) >> 8);
                panel.weights[k / 2 + 2 * i + 1][v] = (Words)((Shorts)look_up_bytes(square[i], own + 0x03030202) >> 8);
            }
        }
    }
}
