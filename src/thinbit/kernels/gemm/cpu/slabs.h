// Many rows with AVX2, whose 16 registers hold too few rows to pay for unpacking a weight.
//
// A slab of the panel is unpacked into L1, and all rows pass over it. The results have the bits of quantized.c's tiles.
// With AVX-512's tiles of eight rows, this is slower.
#pragma once
#include "gemm/cpu/tile.h"

enum { SLAB = OPERAND == OPERAND_FLOAT32 ? 128 : 256 };  // inputs: a whole number of blocks
typedef struct {
    Unpacked steps[SLAB / DEPTH][PANEL / LANES];
    Floats scales[SLAB / CHUNK][PANEL / LANES];  // of each block
    size_t blocks, first_byte, first_block_byte, end_bytes[SLAB / CHUNK];
} Slab;

static void unpack_slab(const Gemm* gemm, Panel panel, int start, Slab* slab) {
    const int size = min(SLAB, gemm->x.width - start), block_size = gemm->x.block;
    slab->blocks = cdiv(size, block_size), slab->first_byte = (size_t)start * OPERAND_BYTES;
    slab->first_block_byte = (size_t)gemm->x.width * OPERAND_BYTES + start / block_size * sizeof(Block);
    for (int k = 0, index = 0, group = start / gemm->w.group; k < size; ++index) {
        if (start + k >= (group + 1) * gemm->w.group) ++group;
        slab->end_bytes[index] = (size_t)(start + min(size, k + block_size)) * OPERAND_BYTES;
        __builtin_prefetch(panel.scales + (group + SLAB / CHUNK) * PANEL * SCALE_BYTES, 0, 2);
        if (ZERO_POINT) __builtin_prefetch(panel.zeros + (group + 2 * SLAB / CHUNK) * ZERO_BYTES, 0, 2);
        Words zeros[PANEL / LANES];
        UNROLLED for (int v = 0; v < PANEL / LANES; ++v) {
            slab->scales[index][v] = load_scales(panel.scales + group * PANEL * SCALE_BYTES, v * LANES);
            zeros[v] = ZERO_POINT ? load_zeros(panel.zeros + group * ZERO_BYTES, v * LANES) : (Words){};
        }
        for (const int end = min(size, k + block_size); k < end; k += CHUNK) {
            const u8* chunk = panel.codes + (size_t)(start + k) / CHUNK * CHUNK_BYTES;
            UNROLLED for (int line = 0; line < CHUNK_BYTES; line += 64) __builtin_prefetch(chunk + SLAB / CHUNK * CHUNK_BYTES + line, 0, 2);
            UNROLLED for (int step = 0; step < STEPS; ++step) UNROLLED for (int v = 0; v < PANEL / LANES; ++v) {
                Unpacked w = unpack(chunk, v * LANES, step);
#if AS_BYTES
                w = centered(w, zeros[v]);
#endif
                slab->steps[k / DEPTH + step][v] = w;
            }
        }
    }
}

INLINE void add_slab(const Slab* slab, u8* const* rows, float (*products)[PANEL], int count) {
    const u8* x[TILE_ROWS];
    UNROLLED for (int row = 0; row < count; ++row) x[row] = rows[row];
    for (int first = 0; first < PANEL / LANES; first += 2) {
        const Unpacked* w = slab->steps[0] + first;
        size_t at = slab->first_byte;
        for (size_t index = 0; index < slab->blocks; ++index) {
            Sum sums[TILE_ROWS][2];
            UNROLLED for (int row = 0; row < count; ++row) sums[row][0] = sums[row][1] = (Sum){};
            do {
                UNROLLED for (int step = 0; step < STEPS; ++step) UNROLLED for (int row = 0; row < count; ++row) UNROLLED for (int v = 0; v < 2; ++v)
                    dot(&sums[row][v], &sums[row][v], w[step * PANEL / LANES + v], x[row] + at + step * DEPTH * OPERAND_BYTES);
                w += STEPS * PANEL / LANES, at += CHUNK * OPERAND_BYTES;
            } while (at < slab->end_bytes[index]);
            UNROLLED for (int row = 0; row < count; ++row) UNROLLED for (int v = 0; v < 2; ++v) {
                Floats* total = (Floats*)products[row] + first + v;
                const float scale = ((const Block*)(x[row] + slab->first_block_byte))[index].scale;
                *total = fmadd(as_product(sums[row][v]), slab->scales[index][first + v] * scale, *total);
            }
            __asm__("" ::: "memory");  // the totals stay where they are: there are no registers for them
        }
    }
}

static __attribute__((noinline)) void add_whole(const Slab* slab, u8* const* rows, float (*products)[PANEL]) { add_slab(slab, rows, products, TILE_ROWS); }
static __attribute__((noinline)) void add_half(const Slab* slab, u8* const* rows, float (*products)[PANEL]) { add_slab(slab, rows, products, TILE_ROWS / 2); }

static __attribute__((noinline)) void multiply_by_slabs(const Gemm* gemm, Panel panel, u8* const* rows, float (*products)[PANEL], int count) {
    memset(products, 0, round_up(count, TILE_ROWS) * sizeof *products);
    Slab slab;
    for (int start = 0; start < gemm->x.width; start += SLAB) {
        unpack_slab(gemm, panel, start, &slab);
        for (int first = 0; first < count; first += TILE_ROWS) (count - first > TILE_ROWS / 2 ? add_whole : add_half)(&slab, rows + first, products + first);
    }
}
