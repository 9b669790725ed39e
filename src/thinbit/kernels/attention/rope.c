// The heads' norms and RoPE, and the write to the KV cache. A task takes a token.
#include "attention/cache.h"

typedef struct Rotation Rotation;
struct Rotation {
    Heads queries, keys, values;  // without keys, another block has cached them
    Heads rotated;  // the queries' result
    Cache cache;
    Norm query_norm, key_norm;
    const float *cosines, *sines;  // [position, rotary_size / 2]
    const int *positions, *slots;
    int heads, rotary_size;
    int norms_span_heads, normed_values;
    float scale, growth;
    int growth_period;
};

// `spanning` is the inverse rms of all the token's heads, if the norm covers those.
static void transform(const Rotation* args, const float* from, float* to, const Norm* norm, float spanning, int head, int position, float scale) {
    const int size = args->cache.size, half = args->rotary_size / 2, first = args->norms_span_heads ? head * size : 0;
    const Array x = floats_at((float*)from), low = floats_at(to), high = floats_at(to + half);
    if (norm->weight.data) scale *= args->norms_span_heads ? spanning : inverse_rms(x, size, norm->epsilon);
    FOR_VECTORS(i, size) store(low, i, size, load(x, i, size) * (norm->weight.data ? norm_weight(norm, first + i, first + size) * scale : splat(scale)));
    FOR_VECTORS(i, half) {
        const Floats cosine = load(floats_at((float*)args->cosines + (size_t)position * half), i, half);
        const Floats sine = load(floats_at((float*)args->sines + (size_t)position * half), i, half);
        const Floats a = load(low, i, half), b = load(high, i, half);
        store(low, i, half, a * cosine - b * sine), store(high, i, half, b * cosine + a * sine);
    }
}

static void write_cache(const Cache* cache, size_t place, float* values, float factor) {
    const int size = cache->size;
    const Array from = floats_at(values);
    if (!cache->scales) {
        FOR_VECTORS(i, size) store(row_of(cache->items, place), i, size, load(from, i, size) * factor);
        return;
    }
    Ints amax = {};
    FOR_VECTORS(i, size) amax = track_amax(amax, load(from, i, size) * factor);
    const float scale = cache->scales[place] = amax_of(amax) / 448 + SMALLEST_NORMAL;
    FOR_VECTORS(i, size) store(row_of(cache->items, place), i, size, clamp(load(from, i, size) * factor / scale, 448));
}

TASK(rope_and_cache, Rotation) {
    const Cache* cache = &args->cache;
    const int position = args->positions[task], size = cache->size;
    const float scale = args->growth ? args->scale * (1 + args->growth * __builtin_log1pf(position / args->growth_period)) : args->scale;
    float spanning = args->norms_span_heads ? inverse_rms(floats_at(head_at(args->queries, task, 0)), args->heads * size, args->query_norm.epsilon) : 0;
    for (int head = 0; head < args->heads; ++head)
        transform(args, head_at(args->queries, task, head), head_at(args->rotated, task, head), &args->query_norm, spanning, head, position, scale);
    if (!args->keys.data) return;
    if (args->norms_span_heads) spanning = inverse_rms(floats_at(head_at(args->keys, task, 0)), cache->kv_heads * size, args->key_norm.epsilon);
    for (int head = 0; head < cache->kv_heads; ++head) {
        float key[size], *value = head_at(args->values, task, head);
        transform(args, head_at(args->keys, task, head), key, &args->key_norm, spanning, head, position, 1);
        write_cache(cache, first_place(cache, KEYS, args->slots[task], head) + position % cache->length, key, 1);
        const float factor = args->normed_values ? inverse_rms(floats_at(value), size, args->query_norm.epsilon) : 1;
        write_cache(cache, first_place(cache, VALUES, args->slots[task], head) + position % cache->length, value, factor);
    }
}
