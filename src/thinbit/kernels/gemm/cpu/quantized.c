// GEMV and GEMM on a quantized weight. Bound by reading the weight up to a few rows, and by dot products past those.
//
// Lanes run along the outputs, and x is broadcast, so nothing is summed across lanes, and scales are whole vectors. A
// tile unpacks each weight once for all its rows. It sums a block of inputs in the operand's type, and scales that in float32.
#include "gemm/cpu/tile.h"

#define BY_SLABS (LANES == 8 && OPERAND != OPERAND_INT8)
#if BY_SLABS
#include "gemm/cpu/slabs.h"
#endif

enum { PREFETCH_DISTANCE = 6144 };

// A tile is `count` rows by `vectors` vectors of outputs, from the panel's output `first` on.
INLINE void multiply(const Gemm* gemm, Panel panel, u8* const* rows, float (*products)[PANEL], int first, int count, int vectors) {
    const int width = gemm->x.width, block_size = gemm->x.block;
    const bool two_sums = SECOND_WEIGHT > 1 || (AS_BYTES && count == 1);  // one row has too few to hide their latency
    Floats totals[TILE_ROWS][PANEL / LANES];
    UNROLLED for (int row = 0; row < count; ++row) UNROLLED for (int v = 0; v < vectors; ++v) totals[row][v] = (Floats){};

    for (int k = 0, index = 0, group_end = gemm->w.group; k < width; ++index) {
        Sum sums[TILE_ROWS][PANEL / LANES][2];
        UNROLLED for (int row = 0; row < count; ++row) UNROLLED for (int v = 0; v < vectors; ++v) {
            sums[row][v][0] = (Sum)splat_int(AS_BYTES && !ZERO_POINT ? blocks_of(&gemm->x, rows[row])[index].offset : 0);
            sums[row][v][1] = (Sum){};
        }
        const int end = min(width, k + block_size);
        do {
            UNROLLED for (int line = 0; line < CHUNK_BYTES; line += 64) __builtin_prefetch(panel.codes + PREFETCH_DISTANCE + line);
            UNROLLED for (int step = 0; step < STEPS; ++step) {
                Unpacked w[PANEL / LANES];
                UNROLLED for (int v = 0; v < vectors; ++v) w[v] = unpack(panel.codes, first + v * LANES, step);
                UNROLLED for (int row = 0; row < count; ++row) UNROLLED for (int v = 0; v < vectors; ++v)
                    dot(&sums[row][v][0], &sums[row][v][two_sums], w[v], rows[row] + ((size_t)k + step * DEPTH) * OPERAND_BYTES);
            }
            panel.codes += CHUNK_BYTES, k += CHUNK;
        } while (k < end);

        __builtin_prefetch(panel.scales + 512);
        if (ZERO_POINT) __builtin_prefetch(panel.zeros + 256);
        UNROLLED for (int v = 0; v < vectors; ++v) {
            const Floats scales = load_scales(panel.scales, first + v * LANES);
            const Words zeros = ZERO_POINT ? load_zeros(panel.zeros, first + v * LANES) : (Words){};
            UNROLLED for (int row = 0; row < count; ++row) {
                const Block* block = blocks_of(&gemm->x, rows[row]) + index;
                Sum sum = two_sums ? sums[row][v][0] + sums[row][v][1] * SECOND_WEIGHT : sums[row][v][0];
                if (ZERO_POINT) sum += (Sum)(zeros * block->offset);
                totals[row][v] = fmadd(as_product(sum), scales * block->scale, totals[row][v]);
            }
        }
        if (k >= group_end) {
            group_end += gemm->w.group, panel.scales += PANEL * SCALE_BYTES;
            if (ZERO_POINT) panel.zeros += ZERO_BYTES;
        }
    }
    UNROLLED for (int row = 0; row < count; ++row) UNROLLED for (int v = 0; v < vectors; ++v) STORE(products[row] + first + v * LANES, totals[row][v]);
}

// Fewer rows leave registers for more outputs.
#define DEFINE_TILE(name, count) \
    static __attribute__((noinline)) void name(const Gemm* gemm, Panel panel, u8* const* rows, float (*products)[PANEL]) { \
        enum { VECTORS = count == 1 && LANES < 16 ? 4 : 2 }; \
        for (int first = 0; first < PANEL; first += VECTORS * LANES) \
            multiply(gemm, panel, rows, products, first & -VECTORS * LANES, count, VECTORS); /* the mask is a hint */ \
    }
DEFINE_TILE(one_row, 1)
DEFINE_TILE(half_tile, TILE_ROWS / 2)
DEFINE_TILE(whole_tile, TILE_ROWS)

TASK(gemm, Gemm) {
    const Work work = work_of(&args->rows, &args->out, task);
    const Segment segment = work.segment;
    const int count = segment.count;
    u8* rows[TASK_ROWS];
    for (int i = 0; i < (count == 1 ? 1 : round_up(count, TILE_ROWS)); ++i) rows[i] = args->x.rows + x_row(&args->rows, segment, i) * args->x.row_bytes;
    _Alignas(64) float products[TASK_ROWS][PANEL];
    for (int index = work.first_panel; index < work.end_panel; ++index) {
        const Panel panel = panel_of(&args->w, segment.expert, index);
#if BY_SLABS
        if (count > 4 * TILE_ROWS) {
            prefetch_output(&args->out, &args->rows, segment, 0, count, index);
            multiply_by_slabs(args, panel, rows, products, count);
            store_panel(&args->out, &args->rows, segment, 0, count, index, products, panel.factor);
            continue;
        }
#endif
        for (int first = 0; first < count; first += TILE_ROWS) {
            const int own = min(TILE_ROWS, count - first);
            if (own > 1) prefetch_output(&args->out, &args->rows, segment, first, own, index);
            (own == 1 ? one_row : own <= TILE_ROWS / 2 ? half_tile : whole_tile)(args, panel, rows + first, products);
            store_panel(&args->out, &args->rows, segment, first, own, index, products, panel.factor);
        }
    }
}

// An embedding's rows, dequantized. A task takes one.
typedef struct Lookup Lookup;
struct Lookup {
    Weight w;
    const int* ids;
    float* y;
    int inputs;
};

TASK(look_up, Lookup) {
    const int id = args->ids[task], lane = id % LANES, column = id % PANEL - lane, group = args->w.group;
    const Panel panel = panel_of(&args->w, 0, id / PANEL);
    for (int start = 0; start < args->inputs; start += CHUNK) {
        const u8* chunk = panel.codes + (size_t)start / CHUNK * CHUNK_BYTES;
        const float scale = load_scales(panel.scales + start / group * PANEL * SCALE_BYTES, column)[lane] * panel.factor;
        const float zero = ZERO_POINT ? load_zeros(panel.zeros + start / group * ZERO_BYTES, column)[lane] : 0;
        for (int k = 0; k < min(CHUNK, args->inputs - start); ++k)
            args->y[(size_t)task * args->inputs + start + k] = (lane_value(chunk, column, lane, k) - zero) * scale;
    }
}
