// The whole block. A pair is one slot of one token, and a row is a pair's place once they are sorted by expert.

struct Call {
    Tensors tensors;
    int tokens;
    int starts[ALL_EXPERTS + 1];           // each expert's first row, and then the end of the last
    int active[ALL_EXPERTS], active_count;  // the experts that have rows
    int* token_of;                          // for each row
    float* weight_of;                       // for each row, its routing weight
    Inputs *x, *h;                          // a row for each token; and the activations, in sorted rows
};

// Sorts the pairs by expert, and then by token. A slot whose id names no expert is left out. Any slot after the
// TOP_K that the router chose goes to the shared expert.
template <class Weight> void sort_pairs(Call& call, const int64_t* ids, const Weight* weights) {
    auto for_pairs = [&](auto function) {
        for (int token = 0; token < call.tokens; token++)
            for (int slot = 0; slot < SLOTS; slot++) {
                long pair = long(token) * TOP_K + slot;
                if (slot == TOP_K) function(EXPERTS, token, -1);
                else if (uint64_t(ids[pair]) < EXPERTS) function(ids[pair], token, pair);
            }
    };
    int next[ALL_EXPERTS] = {};
    for_pairs([&](int expert, int, long) { next[expert]++; });
    call.starts[0] = call.active_count = 0;
    for (int expert = 0; expert < ALL_EXPERTS; expert++) {
        if (next[expert]) call.active[call.active_count++] = expert;
        call.starts[expert + 1] = call.starts[expert] + next[expert];
        next[expert] = call.starts[expert];
    }
    for_pairs([&](int expert, int token, long pair) {
        call.token_of[next[expert]] = token;
        call.weight_of[next[expert]++] = pair < 0 ? 1 : load_floats<1>(weights + pair, 1)[0];
    });
}

// Runs a strip of one expert's first layer and its activation, and writes that part of `h`.
void first_layer(const Call& call, int expert, Strip strip, Sums (&sums)[2]) {
    int end = call.starts[expert + 1], step = rows_at_a_time(end - call.starts[expert]);
    for (int first = call.starts[expert]; first < end; first += step) {
        int count = lesser(step, end - first);
        const Inputs* rows[STRIP_ROWS];
        for (int r = 0; r < count; r++) rows[r] = call.x + call.token_of[first + r] * row_length(HIDDEN);
        multiply_first_layer(call.tensors, expert, strip, rows, count, sums);
        for (int r = 0; r < count; r++)
            for (int group = 0; group < strip.outputs; group += 32) {
                Floats h[32 / LANES] = {};
                for (int at = group; at < lesser(group + 32, strip.outputs); at += LANES) {
                    int output = strip.first + at;
                    Floats value = activated(call.tensors, expert, output, sums, r, at, call.weight_of[first + r]);
                    h[(at - group) / LANES] = select(LANE_NUMBERS < within<INNER, LANES>(output), value, Floats{});
                }
                call.h[(first + r) * row_length(INNER) + (strip.first + group) / 32].set(h);
            }
    }
}

// Runs a strip of all experts' second layers, and writes each token's sum. `totals` has a strip for each token.
void second_layer(const Call& call, Strip strip, Sums sums, Floats* totals, Output* out) {
    size_t vectors = ceil_div(strip.outputs, LANES);
    __builtin_memset(totals, 0, call.tokens * vectors * sizeof(Floats));
    for (int index = 0; index < call.active_count; index++) {
        int expert = call.active[index], next = call.active[lesser(index + 1, call.active_count - 1)];
        int end = call.starts[expert + 1], step = rows_at_a_time(end - call.starts[expert]);
        for (int first = call.starts[expert]; first < end; first += step) {
            int count = lesser(step, end - first);
            const Inputs* rows[STRIP_ROWS];
            for (int r = 0; r < count; r++) rows[r] = call.h + (first + r) * row_length(INNER);
            multiply_strip(down_of(call.tensors, expert), down_of(call.tensors, next), strip, rows, count, sums);
            for (int r = 0; r < count; r++) {
                Floats* total = totals + call.token_of[first + r] * vectors;
                float weight = call.weight_of[first + r];
                for (int at = 0; at < strip.outputs; at += LANES)
                    total[at / LANES] += weighted(call.tensors, expert, strip.first + at, sums.at(r, at), weight);
            }
        }
    }
    for (long token = 0; token < call.tokens; token++)
        for (int at = 0; at < strip.outputs; at += LANES) {
            int output = strip.first + at;
            Floats total = totals[token * vectors + at / LANES] * SCALE;
            store_floats(out + token * OUT_FEATURES + output, total, within<OUT_FEATURES, LANES>(output));
        }
}

// Writes each token's weighted sum of its experts to `out`. All arrays are contiguous. The routing weights are in fp32
// if `has_fp32_weights`, and otherwise have the tokens' dtype.
EXPORT Status run_experts(Tensors tensors, const Token* x, const int64_t* ids, const void* weights,
                          int has_fp32_weights, Output* out, int tokens, Starter start, int threads) {
    Team team = {start, threads};
    Strips<OUT_FEATURES> down_strips(2 * threads);
    size_t pairs = size_t(tokens) * SLOTS, total_vectors = size_t(tokens) * down_strips.width / LANES;
    Buffer<int> token_of(pairs);
    Buffer<float> weight_of(pairs);
    Buffer<Inputs> inputs(tokens * row_length(HIDDEN)), h(pairs * row_length(INNER));
    SumsBuffer sums(2 * threads, pairs);
    Buffer<Floats> totals(threads * total_vectors);
    if (!(token_of && weight_of && inputs && h && sums.memory && totals)) return OUT_OF_MEMORY;

    Call call;
    call.tensors = tensors, call.tokens = tokens, call.token_of = token_of, call.weight_of = weight_of;
    call.x = inputs, call.h = h;
    if (has_fp32_weights) sort_pairs(call, ids, (const float*)weights);
    else sort_pairs(call, ids, (const Token*)weights);

    parallel_for(team, ceil_div(tokens, 8), [&](int task, int) {
        for (long token = 8 * task; token < lesser(8 * task + 8, tokens); token++)
            prepare_row<HIDDEN>(x + token * HIDDEN, call.x + token * row_length(HIDDEN));
    });
    Strips<INNER> up_strips(ceil_div(8 * threads, greater(call.active_count, 1)));
    parallel_for(team, call.active_count * up_strips.count, [&](int task, int thread) {
        Sums own[2] = {sums[2 * thread], sums[2 * thread + 1]};
        first_layer(call, call.active[task / up_strips.count], up_strips[task % up_strips.count], own);
    });
    parallel_for(team, down_strips.count, [&](int task, int thread) {
        second_layer(call, down_strips[task], sums[2 * thread], totals + thread * total_vectors, out);
    });
    return DONE;
}
