// GPTQ's inner loop, as gptq.py describes it. Lanes run along the weight's rows, which do not depend on each other.

typedef struct Tile Tile;
struct Tile {
    Array targets, lower, columns, errors, scale, zero;  // `zero` may be null
    const u8* kept;  // may be null
    int count, rows;  // of the weight's columns, and of its rows
    int task_rows;
    float largest, smallest_normal;  // the second is 0 for integers
    int mantissa_bits;
};

INLINE Floats at(Array array, int column, int row, int rows) { return load(floats_at(row_of(array, column).data), row, rows); }

TASK(quantize_columns, Tile) {
    const Tile tile = *args;
    const int rows = tile.rows;
    Floats errors[tile.count];
    for (int row = task * tile.task_rows; row < min(rows, (task + 1) * tile.task_rows); row += LANES) for (int j = 0; j < tile.count; ++j) {
        const float* lower = (const float*)row_of(tile.lower, j).data;
        Floats updated = at(tile.targets, j, row, rows);
        for (int i = 0; i < j; ++i) updated = fmadd(errors[i], splat(lower[i]), updated);
        const Floats scale = at(tile.scale, j, row, rows), zero = tile.zero.data ? at(tile.zero, j, row, rows) : (Floats){};
        Floats steps = smaller(tile.largest - zero, larger(tile.zero.data ? -zero : splat(-tile.largest), updated / scale));
        steps = tile.smallest_normal ? round_to_grid(steps, tile.mantissa_bits, tile.smallest_normal) : to_floats(round_to_ints(steps));
        if (tile.kept) for (int lane = 0; lane < min(LANES, rows - row); ++lane) steps[lane] *= tile.kept[(size_t)j * rows + row + lane];
        errors[j] = at(tile.columns, j, row, rows) - steps * scale;
        store(floats_at(row_of(tile.errors, j).data), row, rows, errors[j]);
    }
}
