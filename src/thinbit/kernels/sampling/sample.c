// Each row's next token on a CPU, by the rules of llm/sampling.py. A task takes a row.
//
// Nothing is sorted: bisecting a float's bits finds where top-k or top-p cuts.

typedef struct Settings Settings;
struct Settings {
    u64 key;  // of its random numbers
    int* sequence;  // if not null, it gets the token at its position
    float temperature;  // 0 is greedy
    float top_p, min_p;
    u32 top_k;  // 0 keeps every token
};

typedef struct Sampling Sampling;
struct Sampling {
    const float* logits;  // rows are padded to whole vectors with -inf
    float* weights;  // scratch of the same size
    const Settings* settings;  // for each row
    int *tokens, *positions;
    int* sampled;  // the tokens again, with -1 for logits that are not finite
    int size;
};

// Floats are in the order of these integers, and the function is its own inverse.
INLINE int ordered(int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

// The sum of the weights, or without any the count, of the logits from `lowest` up.
static double mass_from(const float* logits, const float* weights, int size, float lowest) {
    double mass = 0;
    for (int start = 0; start < size; start += 4096) {
        Floats sum = {};
        for (int i = start; i < min(size, start + 4096); i += LANES)
            sum += choose(LOAD(Floats, logits + i) >= lowest, weights ? LOAD(Floats, weights + i) : splat(1), (Floats){});
        mass += sum_of(sum);
    }
    return mass;
}

// The highest logit, from `lowest` to `top`, at which that mass reaches `target`.
static float cut(const float* logits, const float* weights, int size, float lowest, float top, double target) {
    int64_t low = ordered(as_bits(lowest)), high = ordered(as_bits(top));
    while (low < high) {
        const int middle = low + (high - low + 1) / 2;
        if (mass_from(logits, weights, size, as_float(ordered(middle))) >= target) low = middle;
        else high = middle - 1;
    }
    return as_float(ordered(low));
}

// SplitMix64's output function.
static u64 mixed(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

// Returns -1 where rounding has left the draw just past the last token.
static int draw(const Settings* settings, const float* logits, float* weights, int size, float top, u64 position) {
    FOR_VECTORS(i, size) STORE(weights + i, exp_of((LOAD(Floats, logits + i) - top) / settings->temperature));
    float lowest = settings->top_k ? cut(logits, NULL, size, -INFINITE, top, settings->top_k) : -INFINITE;
    if (settings->top_p < 1) lowest = cut(logits, weights, size, lowest, top, settings->top_p * mass_from(logits, weights, size, lowest));
    if (settings->min_p > 0) lowest = __builtin_fmaxf(lowest, top + settings->temperature * __builtin_logf(settings->min_p));
    double left = (mixed(settings->key + position * 0x9E3779B97F4A7C15) >> 11) * 0x1p-53 * mass_from(logits, weights, size, lowest);
    for (int token = 0; token < size; ++token)
        if (logits[token] >= lowest && (left -= weights[token]) < 0) return token;
    return -1;
}

TASK(sample, Sampling) {
    const int size = args->size, position = ++args->positions[task];
    const Settings* settings = args->settings + task;
    const float* logits = args->logits + (size_t)task * size;
    Floats tops = splat(-INFINITE);
    Ints magnitudes = {}, places = {};
    FOR_VECTORS(i, size) {
        const Floats own = LOAD(Floats, logits + i);
        places = larger_ints(places, (own > tops) & i), tops = larger(own, tops), magnitudes = track_amax(magnitudes, own);
    }
    const float top = max_of(tops), amax = amax_of(magnitudes);
    int token = size;
    for (int lane = 0; lane < LANES; ++lane)
        if (tops[lane] == top) token = min(token, places[lane] + lane);
    const bool finite = amax == amax && __builtin_fabsf(top) < INFINITE;
    if (finite && settings->temperature > 0) {
        const int drawn = draw(settings, logits, args->weights + (size_t)task * size, size, top, position);
        token = drawn < 0 ? token : drawn;
    }
    args->tokens[task] = finite ? token : 0, args->sampled[task] = finite ? token : -1;
    if (settings->sequence) settings->sequence[position] = args->tokens[task];
}
