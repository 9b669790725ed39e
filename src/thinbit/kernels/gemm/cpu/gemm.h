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

// The epilogue, for one row of a panel.
static void store_panel(const Output* out, int expert, int row, int panel, const float* products, float factor) {
    const Array y = row_of(out->y, row);
    UNROLLED FOR_VECTORS(i, PANEL) {
        const int column = panel * PANEL + i;
        Floats values = LOAD(Floats, products + i) * (factor * out->factor);
        if (out->bias.data) values += load(row_of(out->bias, expert), column, out->outputs);
        if (out->accumulates) values += load(y, column, out->outputs);
        store(y, column, out->outputs, values);
    }
}
