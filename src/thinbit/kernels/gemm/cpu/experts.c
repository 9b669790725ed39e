// What a mixture of experts does around its two GEMMs: routing, sorting rows by expert, and the weighted sum.
#include "gemm/cpu/gemm.h"

typedef struct Routing Routing;
struct Routing {
    Array logits, expert_scales;
    int* ids;
    float* weights;
    int experts, top_k;
    int normalized;  // the softmax is over the chosen experts
    float logit_factor;
};

// A task takes a token. Of equal logits the first wins, and NaN still gives valid ids.
TASK(route, Routing) {
    const float* logits = (const float*)row_of(args->logits, task).data;
    const int top_k = args->top_k;
    int* ids = args->ids + (size_t)task * top_k;
    float* weights = args->weights + (size_t)task * top_k;
    for (int expert = 0; expert < args->experts; ++expert) {
        int place = min(expert, top_k);
        for (; place > 0 && logits[expert] > logits[ids[place - 1]]; --place)
            if (place < top_k) ids[place] = ids[place - 1];
        if (place < top_k) ids[place] = expert;
    }
    const float top = logits[ids[0]];
    float total = 0;
    for (int i = 0; i < top_k; ++i) total += weights[i] = __builtin_expf((logits[ids[i]] - top) * args->logit_factor);
    if (!args->normalized) {
        total = 0;
        for (int expert = 0; expert < args->experts; ++expert) total += __builtin_expf((logits[expert] - top) * args->logit_factor);
    }
    for (int i = 0; i < top_k; ++i) weights[i] *= (args->expert_scales.data ? value_at(args->expert_scales, ids[i]) : 1) / total;
}

typedef struct Sorting Sorting;
struct Sorting {
    const int* ids;  // one that names no expert gets no segment
    int *order, *places;  // the second is scratch, with an entry for each expert
    Segment* segments;
    int count, experts, segment_count, segment_rows;
};

TASK(sort_rows, Sorting) {
    int *places = args->places, segment = 0;
    memset(places, 0, args->experts * sizeof(int));
    for (int row = 0; row < args->count; ++row)
        if ((u32)args->ids[row] < (u32)args->experts) ++places[args->ids[row]];
    for (int expert = 0, first = 0; expert < args->experts; ++expert) {
        const int end = first + places[expert];
        for (int at = places[expert] = first; at < end; at += args->segment_rows)
            args->segments[segment++] = (Segment){expert, at, min(args->segment_rows, end - at)};
        first = end;
    }
    while (segment < args->segment_count) args->segments[segment++] = (Segment){};
    for (int row = 0; row < args->count; ++row)
        if ((u32)args->ids[row] < (u32)args->experts) args->order[places[args->ids[row]]++] = row;
}

typedef struct Mixing Mixing;
struct Mixing {
    Array outputs, shared, shared_logits, y;
    const float* weights;
    int top_k, size;
};

// A task takes a token.
TASK(mix, Mixing) {
    const size_t first = (size_t)task * args->top_k;
    const Floats gate = args->shared.data ? sigmoid(splat(value_at(row_of(args->shared_logits, task), 0))) : (Floats){};
    FOR_VECTORS(i, args->size) {
        Floats sum = args->shared.data ? gate * load(row_of(args->shared, task), i, args->size) : (Floats){};
        for (size_t row = first; row < first + args->top_k; ++row)
            sum = fmadd(splat(args->weights[row]), load(row_of(args->outputs, row), i, args->size), sum);
        store(row_of(args->y, task), i, args->size, sum);
    }
}
