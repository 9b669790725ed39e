// y = x @ dequantize(w).T for int4 weights and 2 to 16 rows of x, as when drafts are verified. Bound by reading w.
//
// Weights arrive as in the GEMV. Codes only lose their zero point before the tensor core, and each group's
// accumulators are scaled after it. All of x would take the room of the weights, so each slice streams its part through
// X_TILES buffers. Those hold two boxes of 128 swizzled bytes a row, as TMA would leave them. But cp.async is faster here.
#include "gemm/sm90/gemv.cuh"
#include "gemm/sm90/weight_stream.cuh"

// With wgmma, four warps read x once. But each group waits for its instructions, so it must be a whole tile.
constexpr bool WGMMA = BLOCK_M > 8 && SCALES == 1;
constexpr int X_TILE_BYTES = 2 * X_BOX_BYTES, X_TILES = ROW_BYTES / (SLICES * X_TILE_BYTES);
constexpr int SLICE_THREADS = WARPGROUPS * 128, ROWS_AT_ONCE = SLICE_THREADS / 16, COPIES = ceil_div(BLOCK_M, ROWS_AT_ONCE);
static_assert(NIBBLES && GROUP >= 32 && X_TILES >= 2);

DEVICE const u8* x_buffer(const Thread& thread, int index) { return shared().x[0] + (thread.slice * X_TILES + index) * X_TILE_BYTES; }

// Where the piece of 16 bytes lies in a buffer.
DEVICE int x_offset(int row, int piece) { return piece / 8 * X_BOX_BYTES + row * 128 + (piece ^ row) % 8 * 16; }

// A thread's 16 bytes of each row of x that it copies. Rows that x lacks hold anything, and their results are never stored.
struct InputCopies {
    const uint4* from[COPIES];
    u32 to;
    int k, ends[COPIES], padding;  // from tile `padding` on, it lies past the end of the rows, and becomes zero

    // It starts at the slice's tile `first`, in the buffer of that number.
    __device__ InputCopies(const Operands& gemm, const Work& work, const Thread& thread, int first) : k(work.begin + first * SLICES) {
        const int pieces = ceil_div(gemm.inputs, 8), piece = threadIdx.x % 16, row = threadIdx.x % SLICE_THREADS / 16;
        to = shared_address(x_buffer(thread, first)) + x_offset(row, piece);
        padding = (pieces - piece + 15) / 16;
        UNROLLED for (int i = 0; i < COPIES; ++i) {
            from[i] = gemm.x + ((row + i * ROWS_AT_ONCE) * pieces + k * 16 + piece);
            ends[i] = row + i * ROWS_AT_ONCE < gemm.rows ? work.end : 0;
        }
    }

    // One group of copies, which is empty past the block's part of K. The next buffer lies `step` bytes on.
    __device__ void next(int step) {
        UNROLLED for (int i = 0; i < COPIES; ++i) {
            if (k < ends[i])
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + i * ROWS_AT_ONCE * 128), "l"(from[i]), "r"(k < padding ? 16 : 0) : "memory");
            from[i] += SLICES * 16;
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        k += SLICES, to += step;
    }
};

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    if constexpr (FLOAT16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else a = bfloat16_fma(a, b, c);
    return a;
}

// The tensor core gets (code - zero point) * 2^UNIT, which is exact.
constexpr int UNIT = 1 - FRACTION;

DEVICE u32 negated_zero(const PackedTile& packed, int row, int group) {
    return fma_pairs(twice(packed.zero(row, group)) + INTEGER_BASE, pair_of_power(UNIT) | twice(0x8000), pair_of_power(1));
}

// Register r of the tile. As they lie, its codes read as multiples of the smallest subnormal, or of 16 times that.
DEVICE u32 centred(const PackedTile& packed, int r, u32 negated_zero) {
    const u32 codes = packed.words[r / 4] >> r / 2 % 2 * 8 & twice(15 << r % 2 * 4);
    return fma_pairs(codes, pair_of_power(BIAS - r % 2 * 4), negated_zero);
}

DEVICE float group_scale(const PackedTile& packed, int row, int group) {
    const int index = row * SCALES + group;
    const u32 word = packed.scales.at[index * SCALE_BYTES / 4];
    return SCALE_BYTES == 4 ? as_float(word) : to_float<false>(word, index % 2);
}

struct GemvRows : WeightStream {
    using Accumulator = float;
    static constexpr int OCTETS = BLOCK_M / 8, GROUP_QUARTERS = 4 / SCALES;  // a quarter of a tile is 32 columns

    struct Input {
        __device__ Input(const Operands&, const Work&, const Thread&) {}

        DEVICE void fetch(const Operands& gemm, const Work& work, const Thread& thread) {
            InputCopies copies(gemm, work, thread, 0);
            UNROLLED for (int i = 0; i < X_TILES - 1; ++i) copies.next(X_TILE_BYTES);
        }
    };

    DEVICE float row_scale(const Weight&, int) { return power_of_two(-UNIT); }

    // The left operand for a step of 16 columns.
    DEVICE void fragment_of(const PackedTile& tile, int step, u32 (&w)[4]) {
        UNROLLED for (int r = 0; r < 4; ++r) w[r] = centred(tile, 4 * step + r, negated_zero(tile, r % 2, step * SCALES / 8));
    }

    DEVICE void multiply_by_warp(const PackedTile (&tiles)[TILES], int group, const u8* x_tile, int lane, float (&partial)[TILES][ACCUMULATORS]) {
        UNROLLED for (int i = 0; i < TILES * ACCUMULATORS; ++i) partial[i / ACCUMULATORS][i % ACCUMULATORS] = 0;
        const u32 first = shared_address(x_tile) + x_offset(lane % 8, lane / 8);
        UNROLLED for (int quarter = group * GROUP_QUARTERS; quarter < (group + 1) * GROUP_QUARTERS; ++quarter) {
            u32 x[OCTETS][4], w[4];
            UNROLLED for (int j = 0; j < OCTETS; ++j) load_fragments(x[j], (first ^ quarter % 2 * 64) + quarter / 2 * X_BOX_BYTES + j * 8 * 128);
            UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
                const int half = i / TILES, tile = i % TILES;
                fragment_of(tiles[tile], 2 * quarter + half, w);
                UNROLLED for (int j = 0; j < OCTETS; ++j) warp_mma<FLOAT16>(partial[tile] + 4 * j, w[0], w[1], w[2], w[3], x[j][2 * half], x[j][2 * half + 1]);
            }
        }
    }

    // While the tensor core multiplies two fragments, the warp makes the next two.
    DEVICE void multiply_by_warpgroup(const PackedTile (&tiles)[TILES], const u8* x_tile, float (&partial)[TILES][ACCUMULATORS]) {
        const Descriptor x(x_tile);
        UNROLLED for (int first = 0; first < 8 * TILES; first += 2) {
            u32 w[2][4];
            UNROLLED for (int i = first; i < first + 2; ++i) fragment_of(tiles[i % TILES], i / TILES, w[i % 2]), pin(w[i % 2]);
            mma_begin();
            UNROLLED for (int i = first; i < first + 2; ++i) {
                const int step = i / TILES;
                mma(partial[i % TILES], w[i % 2], x.at(step / 4 * X_BOX_BYTES + step % 4 * 32), step > 0);
            }
            mma_commit();
            if (first + 2 < 8 * TILES) mma_wait<1>();
        }
        mma_wait<0>();
        UNROLLED for (int tile = 0; tile < TILES; ++tile) pin(partial[tile]);
    }

    DEVICE void accumulate_group(const PackedTile (&tiles)[TILES], int group, const u8* x_tile, int lane, Accumulator (&acc)[TILES][ACCUMULATORS]) {
        float partial[TILES][ACCUMULATORS];
        if constexpr (WGMMA) multiply_by_warpgroup(tiles, x_tile, partial);
        else multiply_by_warp(tiles, group, x_tile, lane, partial);
        UNROLLED for (int tile = 0; tile < TILES; ++tile)
            UNROLLED for (int i = 0; i < ACCUMULATORS; ++i) acc[tile][i] += partial[tile][i] * group_scale(tiles[tile], i / 2 % 2, group);
    }

    DEVICE void multiply(const Operands& gemm, const Work& work, const Thread& thread, Pipeline& pipeline, Accumulator (&acc)[TILES][ACCUMULATORS]) {
        constexpr int BACK = (1 - X_TILES) * X_TILE_BYTES;
        InputCopies copies(gemm, work, thread, X_TILES - 1);
        int buffer = 0;  // the copies go to the one before it
        _Pragma("unroll 1") for (int k = work.begin; k < work.end; k += SLICES, pipeline.advance()) {
            // Past the barrier, the slice's copies for this tile have landed, and all its warps have read the last one.
            asm volatile("cp.async.wait_group %0;" ::"n"(X_TILES - 2) : "memory");
            if constexpr (WGMMA) fence_async_proxy();
            asm volatile("bar.sync %0, %1;" ::"r"(thread.slice + 1), "n"(SLICE_THREADS) : "memory");
            copies.next(buffer ? X_TILE_BYTES : BACK);
            pipeline.wait_until_full();
            PackedTile tiles[TILES];
            UNROLLED for (int tile = 0; tile < TILES; ++tile) tiles[tile].load(shared().w(pipeline.stage, thread.group * TILES + tile) + thread.slice * TILE_BYTES);
            Pipeline::release(pipeline.stage, thread.lane);
            UNROLLED for (int group = 0; group < SCALES; ++group) accumulate_group(tiles, group, x_buffer(thread, buffer), thread.lane, acc);
            buffer = buffer + 1 == X_TILES ? 0 : buffer + 1;
        }
    }
};

GEMM_KERNEL(gemv_rows, GemvRows)
