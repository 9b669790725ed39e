// Gated DeltaNet on a CPU, token by token, as `DeltaNet` in models/decoder.py defines it. Bound by the passes over its state.

typedef struct DeltaRule DeltaRule;
struct DeltaRule {
    Array projected;  // q, k, v, z, b and a, in float32. The convolution replaces the first three
    Array earlier;  // the convolution's inputs: [slot, position % taps, channel]
    Array convolution, log_rate, rate_bias;
    Norm norm;
    Array y;
    float* state;
    const int *positions, *slots;
    const int* bounds;  // where each sequence's tokens start. One whose slot changes leaves its earlier state behind
    int tokens, taps, key_heads, value_heads, key_size, value_size;
};

INLINE int channels_of(const DeltaRule* args) { return 2 * args->key_heads * args->key_size + args->value_heads * args->value_size; }

// A task takes CHANNELS of every token.
TASK(convolve, DeltaRule) {
    const int taps = args->taps, end = min(channels_of(args), (task + 1) * CHANNELS);
    for (int i = task * CHANNELS; i < end; i += LANES) {
        Floats weights[taps];
        for (int tap = 0; tap < taps; ++tap)
            for (int lane = 0; lane < LANES; ++lane) weights[tap][lane] = value_at(args->convolution, min(i + lane, end - 1) * taps + tap);
        for (int token = 0, sequence = 0; token < args->tokens; ++token) {
            const int position = args->positions[token], ring = args->slots[token] * taps;
            if (token == args->bounds[sequence]) ++sequence;
            else if (args->slots[token] != args->slots[token - 1]) for (int tap = 0; tap < taps; ++tap)
                store(row_of(args->earlier, ring + tap), i, end, load(row_of(args->earlier, args->slots[token - 1] * taps + tap), i, end));
            const Floats input = load(row_of(args->projected, token), i, end);
            Floats sum = input * weights[taps - 1];
            for (int back = 1; back < taps && back <= position; ++back)
                sum = fmadd(load(row_of(args->earlier, ring + (position - back) % taps), i, end), weights[taps - 1 - back], sum);
            store(row_of(args->earlier, ring + position % taps), i, end, input);
            store(row_of(args->projected, token), i, end, sum * sigmoid(sum));
        }
    }
}

// A task takes one value head of one sequence.
TASK(update_state, DeltaRule) {
    enum { SLAB = 4 };
    const int heads = args->value_heads, head = task % heads, key_size = args->key_size, size = args->value_size;
    const int first = args->bounds[task / heads], keys = args->key_heads * key_size, channels = channels_of(args);
    if (first == args->tokens) return;
    float* state = args->state + ((size_t)args->slots[first] * heads + head) * key_size * size;
    if (args->positions[first] == 0) memset(state, 0, key_size * size * sizeof(float));
    for (int token = first; token < args->bounds[task / heads + 1]; ++token) {
        float* own = args->state + ((size_t)args->slots[token] * heads + head) * key_size * size;
        if (own != state) state = memcpy(own, state, key_size * size * sizeof(float));
        float* row = (float*)row_of(args->projected, token).data;
        float *query = row + head / (heads / args->key_heads) * key_size, *key = query + keys;
        const float b = row[channels + heads * size + head], a = row[channels + heads * size + heads + head] + value_at(args->rate_bias, head);
        const float decay = __builtin_expf(-__builtin_expf(value_at(args->log_rate, head)) * (a > 20 ? a : __builtin_log1pf(__builtin_expf(a))));
        const float query_factor = 1 / __builtin_sqrtf((sum_of_squares(floats_at(query), key_size) + 1e-6f) * key_size);
        const float key_factor = 1 / __builtin_sqrtf(sum_of_squares(floats_at(key), key_size) + 1e-6f), rate = key_factor * sigmoid(splat(b))[0];
        const Array y = offset_by(row_of(args->y, token), head * size), values = floats_at(row + 2 * keys + head * size);
        for (int d = 0; d < size; d += SLAB * LANES) {
            Floats recalled[SLAB] = {}, updates[SLAB], results[SLAB] = {};
            for (int k = 0; k < key_size; ++k) UNROLLED for (int v = 0; v < SLAB; ++v)
                recalled[v] = fmadd(splat(key[k]), load(floats_at(state + k * size), d + v * LANES, size), recalled[v]);
            UNROLLED for (int v = 0; v < SLAB; ++v) updates[v] = (load(values, d + v * LANES, size) - recalled[v] * (decay * key_factor)) * rate;
            for (int k = 0; k < key_size; ++k) UNROLLED for (int v = 0; v < SLAB; ++v) {
                const Floats updated = fmadd(splat(key[k]), updates[v], load(floats_at(state + k * size), d + v * LANES, size) * decay);
                store(floats_at(state + k * size), d + v * LANES, size, updated), results[v] = fmadd(splat(query[k]), updated, results[v]);
            }
            UNROLLED for (int v = 0; v < SLAB; ++v) store(y, d + v * LANES, size, results[v] * query_factor);
        }
        const float factor = inverse_rms(y, size, args->norm.epsilon);
        FOR_VECTORS(d, size) {
            const Floats z = load(floats_at(row + channels + head * size), d, size);
            store(y, d, size, load(y, d, size) * factor * norm_weight(&args->norm, d, size) * z * sigmoid(z));
        }
    }
}
