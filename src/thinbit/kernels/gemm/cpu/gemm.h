// y = x @ w.T + bias on a CPU: the arguments, and how rows and outputs are cut into tasks.
#pragma once

enum { PANEL = 32 };  // outputs

// Rows that one expert gets: `order[first]` and those after it.
typedef struct Segment Segment;
struct Segment {
    int expert, first, count;
};

// The rows of x and y. With experts, a row of x is used `repeats` times, and each use has its row of y.
typedef struct Rows Rows;
struct Rows {
    const Segment* segments;  // null without experts
    const int* order;
    int count, repeats;
    int block;  // the most in one task
};

typedef struct Output Output;
struct Output {
    Array y, bias;
    float factor;  // of the product, before the bias
    int accumulates;  // into y
    int outputs;
    int block;  // panels in one task
};

typedef struct {
    Segment segment;
    int first_panel, end_panel;
} Work;

INLINE Work work_of(const Rows* rows, const Output* out, int task) {
    const int panels = cdiv(out->outputs, PANEL), blocks = cdiv(panels, out->block), index = task / blocks;
    const int first = index * rows->block, first_panel = task % blocks * out->block;
    const Segment segment = rows->segments ? rows->segments[index] : (Segment){0, first, min(rows->block, rows->count - first)};
    return (Work){segment, first_panel, segment.count ? min(panels, first_panel + out->block) : 0};
}

// Past the segment's end, it repeats the last row, so that a tile needs no bounds.
INLINE int y_row(const Rows* rows, Segment segment, int index) {
    index = segment.first + min(index, segment.count - 1);
    return rows->segments ? rows->order[index] : index;
}

INLINE int x_row(const Rows* rows, Segment segment, int index) {
    return rows->segments ? y_row(rows, segment, index) / rows->repeats : y_row(rows, segment, index);
}

// The epilogue, for `count` rows of a panel, from the segment's row `first` on.
INLINE void store_rows(Output out, const Rows* rows, Segment segment, int first, int count, int panel, float (*products)[PANEL]) {
    Floats bias[PANEL / LANES] = {};
    if (out.bias.data) UNROLLED FOR_VECTORS(i, PANEL) bias[i / LANES] = load(row_of(out.bias, segment.expert), panel * PANEL + i, out.outputs);
    const int left = out.outputs - panel * PANEL;
    for (int row = 0; row < count; ++row) {
        const Array y = offset_by(row_of(out.y, y_row(rows, segment, first + row)), panel * PANEL);
        UNROLLED FOR_VECTORS(i, PANEL) {
            const Floats values = LOAD(Floats, products[row] + i) * out.factor + bias[i / LANES];
            store(y, i, left, out.accumulates ? values + load(y, i, left) : values);
        }
    }
}

static void store_panel(const Output* out, const Rows* rows, Segment segment, int first, int count, int panel, float (*products)[PANEL], float factor) {
    Output own = *out;
    own.factor *= factor;
    if (own.y.type == FLOAT32) store_rows(own, rows, segment, first, count, panel, products);  // compiled for that type
    else store_rows(own, rows, segment, first, count, panel, products);
}

// For the rows that `store_panel` will write.
INLINE void prefetch_output(const Output* out, const Rows* rows, Segment segment, int first, int count, int panel) {
    for (int row = 0; row < count; ++row) {
        const u8* start = offset_by(row_of(out->y, y_row(rows, segment, first + row)), panel * PANEL).data;
        __builtin_prefetch(start, 1, 2), __builtin_prefetch(start + PANEL * size_of(out->y.type) - 1, 1, 2);
    }
}
