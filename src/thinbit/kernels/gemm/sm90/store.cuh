// What epilogues are built from: scales and bias, the split-K reduction, and stores with and without TMA.
#pragma once
#include "gemm/sm90/fragment.cuh"
#include "gemm/sm90/pipeline.cuh"

// Turns accumulators into values of y. Its factors are fetched before the mainloop, so nothing waits for them after it.
struct Scaling {
    float scale[TILES][2], bias[TILES][2];

    template <class Mainloop> __device__ Scaling(Mainloop, const Operands& gemm, const Work& work, const Thread& thread) {
        UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
            const WeightTile tile = own_tile(gemm, work, thread, i / 2);
            scale[i / 2][i % 2] = Mainloop::row_scale(tile.weight, tile.row(thread.output(i % 2)));
        }
    }

    // Once earlier kernels have ended: one of them may have written the bias.
    __device__ void load(const Operands& gemm, const Work& work, const Thread& thread) {
        UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
            const WeightTile tile = own_tile(gemm, work, thread, i / 2);
            const u16* biases = STREAM_K || work.begin == 0 ? tile.weight.bias : nullptr;
            bias[i / 2][i % 2] = biases ? to_float<FLOAT16>(biases[tile.row(thread.output(i % 2))], 0) : 0.0f;
        }
        if constexpr (X_ROW_SCALES) {
            for (int m = threadIdx.x % 128; m < BLOCK_M; m += 128)
                cp_async(&extras().x_scales[thread.warpgroup][m], gemm.x_scales + min(work.m + m, gemm.rows - 1));
        }
        if constexpr (DIVIDES_BY_RMS) load_inverse_rms(gemm, work, thread);
    }

    // Runs while the first stage of x is still on its way.
    DEVICE void load_inverse_rms(const Operands& gemm, const Work& work, const Thread& thread) {
        constexpr int ROWS = BLOCK_M < 8 * CONSUMER_WARPS ? ceil_div(BLOCK_M, CONSUMER_WARPS) : 8;  // of a warp at once
        if constexpr (!REDUCES) consumers_sync();  // the last tile's have been read
        _Pragma("unroll 1") for (int top = 0; top < BLOCK_M; top += ROWS * CONSUMER_WARPS) load_inverse_rms<ROWS>(gemm, work, thread, top);
        consumers_sync();
    }

    template <int ROWS> DEVICE void load_inverse_rms(const Operands& gemm, const Work& work, const Thread& thread, int top) {
        const int fours = gemm.x_squares ? squares_in_row(gemm.inputs) / 4 : 0;
        float sums[ROWS] = {};
        for (int first = thread.lane; first < fours; first += 64) {
            UNROLLED for (int i = 0; i < 2 * ROWS; ++i) {
                const int m = work.m + top + i / 2 * CONSUMER_WARPS + thread.warp, index = first + i % 2 * 32;
                const float4* from = reinterpret_cast<const float4*>(gemm.x_squares) + m * fours + index;
                const float4 four = m < gemm.rows && index < fours ? __ldcg(from) : float4{};
                sums[i / 2] += four.x + four.y + four.z + four.w;
            }
        }
        UNROLLED for (int i = 0; i < ROWS; ++i) {
            const int m = top + i * CONSUMER_WARPS + thread.warp;
            const float mean = __fdividef(sum_across_lanes(sums[i]), gemm.inputs);
            if (thread.lane == 0 && m < BLOCK_M) extras().inverse_rms[m] = gemm.x_squares ? rsqrtf(mean + gemm.epsilon) : 1.0f;
        }
    }

    // The thread's part of the fragment that holds rows 8j to 8j + 7 of a tile.
    template <class Accumulator>
    __device__ float4 operator()(const Accumulator (&acc)[TILES][ACCUMULATORS], int tile, int j, const Thread& thread) const {
        float values[4];
        UNROLLED for (int i = 0; i < 4; ++i) values[i] = float(acc[tile][4 * j + i]) * scale[tile][i / 2];
        const int m = 8 * j + thread.column;
        float2 by = {1.0f, 1.0f};
        if constexpr (X_ROW_SCALES) by = reinterpret_cast<float2&>(extras().x_scales[thread.warpgroup][m]);
        if constexpr (DIVIDES_BY_RMS) by.x *= extras().inverse_rms[m], by.y *= extras().inverse_rms[m + 1];
        return {values[0] * by.x + bias[tile][0], values[1] * by.y + bias[tile][0],
                values[2] * by.x + bias[tile][1], values[3] * by.y + bias[tile][1]};
    }
};

// The base of an epilogue for any number of rows. Its fields are its launch arguments. Every consumer thread calls
//     template <class Values> store(gemm, work, thread, Values values)
// where values(tile, j) is `Scaling`'s float4.
struct TileEpilogue {
    // Before the mainloop. It may fold factors of its own into the scaling.
    __device__ void load(const Operands&, const Work&, const Thread&, Scaling&) const {}
};

DEVICE int own_fragments() { return (FRAGMENTS - split_k_rank() + SPLIT_K - 1) / SPLIT_K; }
DEVICE Partials& partials() {
    return *reinterpret_cast<Partials*>(PARTIALS_REUSE_STAGES ? static_cast<void*>(shared_memory) : extras().partials);
}

// A reduce-scatter: fragments are dealt out to the blocks that split K, and each waits for the partials of its own.
template <class Values> DEVICE void scatter_partials(const Thread& thread, Values values) {
    if constexpr (PARTIALS_REUSE_STAGES && CLUSTER > 1) cluster_arrive(), cluster_wait();
    else if constexpr (PARTIALS_REUSE_STAGES) consumers_sync();
    UNROLLED for (int i = 0; i < TILES * BLOCK_M / 8; ++i) {
        const u32 tile = thread.group * TILES + i % TILES;
        const u32 fragment = i / TILES * FRAGMENTS_ACROSS + tile / TERMS * 4 + thread.warp % 4;
        float4* to = &partials()[fragment / SPLIT_K][tile % TERMS][split_k_rank() * SLICES + thread.slice][thread.lane];
        if constexpr (SPLIT_K > 1)
            send(fragment % SPLIT_K * MULTICAST + multicast_rank(), to, values(i % TILES, i / TILES), extras().partials_arrived);
        else *to = values(i % TILES, i / TILES);
    }
    if constexpr (SPLIT_K > 1) extras().partials_arrived.wait(0);
    else consumers_sync();
}

// `slot` counts the fragments that this block reduces.
DEVICE Fragment fragment_in(int slot, const Operands& gemm, const Work& work, const Thread& thread) {
    const u32 fragment = slot * SPLIT_K + split_k_rank(), across = fragment % FRAGMENTS_ACROSS;
    const int offset = across % 4 * 16 + thread.lane / 4;
    const WeightTile tile = weight_tile(gemm, work.n + across / 4 * TERMS * 64);
    return {int(work.m + fragment / FRAGMENTS_ACROSS * 8 + thread.column), tile.column + offset, tile.count - offset};
}

// Partials are added in rank order, so the result is deterministic.
DEVICE float4 reduce(int slot, int term, const Thread& thread) {
    float4 total = partials()[slot][term][0][thread.lane];
    UNROLLED for (int part = 1; part < SPLIT_K * SLICES; ++part) total = total + partials()[slot][term][part][thread.lane];
    return total;
}

// Keeps the compiler from hoisting what depends on the value above the mainloop, which needs all the registers.
DEVICE int unhoisted(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// A y that L2 cannot keep for the next kernel should not push x and w out of it.
DEVICE void send_box(const Operands& gemm, int column, int row, const u8* box) {
    tma_store(gemm.y_map, column, row, box, cache_policy(u64(gemm.rows) * gemm.y_stride > 16 << 20));
}

// Where BOX_ROWS does not divide BLOCK_M, the last box overlaps the one before it.
constexpr int BOXES_ACROSS = ceil_div(TILES, TERMS), BOXES_IN_TILE = BOXES_ACROSS * ceil_div(BLOCK_M, BOX_ROWS);
DEVICE int box_top(int box) { return min(box / BOXES_ACROSS * BOX_ROWS, BLOCK_M - BOX_ROWS); }

// Boxes of BOX_ROWS x 64 are filled in shared memory. TMA stores them while the next tile starts.
template <class Fill, class Send> DEVICE void store_boxes(const Work& work, const Thread& thread, Fill fill, Send send) {
    constexpr int HELD = BOXES ? BOXES : 1;
    const bool leader = threadIdx.x % 128 == 0;
    UNROLLED for (int box = 0; box < BOXES_IN_TILE; ++box) {
        const int tile = box % BOXES_ACROSS, top = box_top(box);
        u8* buffer = shared().y_box(thread.warpgroup, box % HELD, work.y_stage);
        if (leader && box == 0) wait_until_boxes_are_read<0>();
        if (leader && box >= HELD) wait_until_boxes_are_read<HELD - 1>();
        if (box == 0 || box >= HELD) warpgroup_sync(thread.warpgroup);
        fill(buffer, tile, top);
        fence_async_proxy();
        warpgroup_sync(thread.warpgroup);
        if (leader) send(work.n + (thread.group * TILES + tile) * 64, top, buffer);
    }
}

// A `Fill` that writes pairs(tile, j): a fragment's four values as 16-bit floats, in two words.
template <class Pairs> DEVICE auto box_of_pairs(const Thread& thread, Pairs pairs) {
    const int lane = unhoisted(thread.lane), line = lane / 16 * 8 + lane % 8;
    const int offset = line * 128 + ((thread.warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
    return [=](u8* box, int tile, int top) {
        UNROLLED for (int m = 0; m < BOX_ROWS; m += 16) {
            const uint2 a = pairs(tile, (top + m) / 8), b = pairs(tile, (top + m) / 8 + 1);
            store_transposed(box + m * 128 + offset, a.x, a.y, b.x, b.y);
        }
    };
}

// A `Fill` that writes the values as 16-bit floats.
template <class Values> DEVICE auto box_of_floats(const Thread& thread, Values values) {
    return box_of_pairs(thread, [=](int tile, int j) {
        const float4 y = values(tile, j);
        return uint2{to_halves<FLOAT16>(y.x, y.y), to_halves<FLOAT16>(y.z, y.w)};
    });
}

// A `Send` for BATCHED, where y is [batch, rows, outputs].
template <bool ADD> DEVICE auto send_to_batch(const Operands& gemm, const Work& work) {
    const int batch = work.m / gemm.batch_rows, row = work.m - batch * gemm.batch_rows;
    return [=, &gemm](int column, int top, const u8* box) { tma_store_3d<ADD>(gemm.y_map, column, row + top, batch, box); };
}

// Stores a tile of y in any tiling, as finish(float4) of the complete values.
template <class Values, class Finish>
DEVICE void store_tile(const Operands& gemm, const Work& work, const Thread& thread, Values values, Finish finish) {
    const auto finished = [=](int tile, int j) { return finish(values(tile, j)); };
    if constexpr (SPLIT_K > 1) {
        scatter_partials(thread, values);
        _Pragma("unroll 2") for (int slot = thread.warp; slot < own_fragments(); slot += CONSUMER_WARPS)
            fragment_in(slot, gemm, work, thread).store(gemm, gemm.y, finish(reduce(slot, 0, thread)));
    } else if constexpr (BOXES > 0) {
        const auto send = [&](int column, int top, const u8* box) { send_box(gemm, column, work.m + top, box); };
        store_boxes(work, thread, box_of_floats(thread, finished), send);
    } else {
        UNROLLED for (int i = 0; i < TILES * BLOCK_M / 8; ++i) {
            const int n = work.n + (thread.group * TILES + i % TILES) * 64 + thread.row;
            Fragment{work.m + i / TILES * 8 + thread.column, n, gemm.outputs - n}.store(gemm, gemm.y, finished(i % TILES, i / TILES));
        }
        if constexpr (X_ROW_SCALES) warpgroup_sync(thread.group);  // before the next tile's scales replace these
    }
}
