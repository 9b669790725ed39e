// What a decoder does between its GEMMs, on a CPU. Activations are float32, and a task takes a row.

// hidden = (hidden + factor * post_norm(y)) * scale, if y is given, and x = norm(hidden), if x is.
typedef struct AddNorm AddNorm;
struct AddNorm {
    Array hidden, y, x, scale;
    Norm post_norm, norm;
    float factor;
    int size;
};

INLINE Array floats_in(Array array, size_t row) { return floats_at((float*)array.data + row * array.stride); }

TASK(add_norm, AddNorm) {
    const int size = args->size;
    const Array hidden = floats_in(args->hidden, task);
    if (args->y.data) {
        const Array y = floats_in(args->y, task);
        const bool normed = args->post_norm.weight.data;
        const float factor = args->factor * (normed ? inverse_rms(y, size, args->post_norm.epsilon) : 1);
        const float scale = args->scale.data ? value_at(args->scale, 0) : 1;
        FOR_VECTORS(i, size) {
            const Floats factors = normed ? norm_weight(&args->post_norm, i, size) * factor : splat(factor);
            store(hidden, i, size, fmadd(load(y, i, size), factors, load(hidden, i, size)) * scale);
        }
    }
    if (!args->x.data) return;
    const Array x = floats_in(args->x, task);
    const Norm norm = args->norm;
    const float factor = inverse_rms(hidden, size, norm.epsilon);
    FOR_VECTORS(i, size) store(x, i, size, load(hidden, i, size) * factor * norm_weight(&norm, i, size));
}

// As elementwise/activation.py defines it.
typedef struct Activation Activation;
struct Activation {
    Array gate, up, y;
    int size;
    int interleaved;  // `gate` holds both
    int kind;
    float alpha, limit;
};
enum { SWIGLU, GEGLU, CLAMPED_SWIGLU };

TASK(activate, Activation) {
    const int size = args->size, kind = args->kind, interleaved = args->interleaved;
    const Array gates = floats_in(args->gate, task), ups = floats_in(args->up, task), y = floats_in(args->y, task);
    FOR_VECTORS(i, size) {
        Floats gate = {}, up = {};
        if (!interleaved) gate = load(gates, i, size), up = load(ups, i, size);
        else for (int lane = 0; lane < min(LANES, size - i); ++lane) gate[lane] = value_at(gates, 2 * (i + lane)), up[lane] = value_at(gates, 2 * (i + lane) + 1);
        Floats logit = gate;
        if (kind == GEGLU) logit = gate * fmadd(gate * gate, splat(0.0713548163f), splat(1.5957691216f));
        if (kind == CLAMPED_SWIGLU) gate = smaller(splat(args->limit), gate), up = clamp(up, args->limit) + 1, logit = gate * args->alpha;
        store(y, i, size, gate * sigmoid(logit) * up);
    }
}

// y = x * factor under any soft cap, for x of any type. With ids, it takes those rows of x.
typedef struct Copy Copy;
struct Copy {
    Array x, y;
    const int* ids;
    float factor, cap;
    int size;
};

TASK(copy, Copy) {
    const Array x = row_of(args->x, args->ids ? args->ids[task] : task), y = floats_in(args->y, task);
    FOR_VECTORS(i, args->size) {
        const Floats values = load(x, i, args->size) * args->factor;
        store(y, i, args->size, args->cap ? soft_cap(values, args->cap) : values);
    }
}
