// From a block's sums to y: scales, bias, the meeting of a split K, and the stores.
#pragma once
#include "hopper/ring.cuh"

// Fetched before the sums are computed, so that nothing waits for memory after them.
template <class Product> struct Finish {
    float scale[TILES][2], bias[TILES][2];

    __device__ Finish(const Arguments& args, const Job& job, const Thread& thread) {
        UNROLLED for (int tile = 0; tile < TILES; ++tile) {
            UNROLLED for (int half = 0; half < 2; ++half) {
                const int n = min(job.n + (thread.group * TILES + tile) * 64 + thread.row + 8 * half, args.outputs - 1);
                scale[tile][half] = Product::row_scale(args, n);
                bias[tile][half] = args.bias && job.begin == 0 ? widen<FLOAT16>(args.bias[n], 0) : 0.0f;
            }
        }
        if constexpr (X_ROW_SCALES) {
            for (int m = threadIdx.x % 128; m < BLOCK_M; m += 128)
                copy_float(&rest().x_scales[thread.warpgroup][m], args.x_scales + min(job.m + m, args.rows - 1));
        }
    }

    // Chunk j of a tile: (row, column), (row, column + 1), (row + 8, column), (row + 8, column + 1).
    template <class Sum>
    __device__ float4 operator()(const Sum (&sums)[TILES][SUMS], int tile, int j, const Thread& thread) const {
        float values[4];
        UNROLLED for (int i = 0; i < 4; ++i) values[i] = float(sums[tile][4 * j + i]) * scale[tile][i / 2];
        float2 by = {1.0f, 1.0f};
        if constexpr (X_ROW_SCALES) by = reinterpret_cast<float2&>(rest().x_scales[thread.warpgroup][8 * j + thread.column]);
        return {values[0] * by.x + bias[tile][0], values[1] * by.y + bias[tile][0],
                values[2] * by.x + bias[tile][1], values[3] * by.y + bias[tile][1]};
    }
};

DEVICE void store_chunk(const Arguments& args, int m, int n, float4 values) {
    const u32 pairs[2] = {narrow_pair<FLOAT16>(values.x, values.z), narrow_pair<FLOAT16>(values.y, values.w)};
    UNROLLED for (int i = 0; i < 2; ++i) {
        u16* to = args.out + u64(m + i) * args.outputs + n;
        if (m + i < args.rows && n < args.outputs) to[0] = pairs[i];
        if (m + i < args.rows && n + 8 < args.outputs) to[8] = pairs[i] >> 16;
    }
}

DEVICE int chunks_owned_by(int rank) { return (CHUNKS - rank + SPLIT - 1) / SPLIT; }

// The blocks that share K deal out the chunks. Each adds the parts of its own in rank order, so bits repeat.
template <class Values> DEVICE void store_split(const Arguments& args, const Job& job, const Thread& thread, Values values) {
    Inbox& inbox = *reinterpret_cast<Inbox*>(INBOX_IN_RING ? static_cast<void*>(shared_memory) : rest().inbox);
    const int rank = part_of_k();
    if constexpr (INBOX_IN_RING) cluster_arrive(), cluster_wait();
    UNROLLED for (int i = 0; i < TILES * BLOCK_M / 8; ++i) {
        const u32 chunk = i * WARPS + thread.warp - thread.team * WARPS;
        float4* to = &inbox[chunk / SPLIT][rank * TEAMS + thread.team][thread.lane];
        send(chunk % SPLIT * CREW + place_in_crew(), to, values(i % TILES, i / TILES), rest().delivered);
    }
    rest().delivered.wait(0);
    _Pragma("unroll 2") for (int slot = thread.warp; slot < chunks_owned_by(rank); slot += WARPS * TEAMS) {
        float4 total = inbox[slot][0][thread.lane];
        UNROLLED for (int part = 1; part < PARTS; ++part) {
            const float4 more = inbox[slot][part][thread.lane];
            total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
        }
        const u32 chunk = slot * SPLIT + rank, warp = chunk % WARPS, i = chunk / WARPS;
        const int n = (warp / 4 * TILES + i % TILES) * 64 + warp % 4 * 16 + thread.lane / 4;
        store_chunk(args, job.m + i / TILES * 8 + thread.column, job.n + n, total);
    }
}

// Boxes of BOX_ROWS x 64 are transposed into shared memory. The copy engine stores them while the next job starts.
template <class Values>
DEVICE void store_boxes(const Arguments& args, const Job& job, const Thread& thread, Values values) {
    constexpr int HELD = BOXES ? BOXES : 1;
    static_assert(!BOXES || TILES * BLOCK_M / BOX_ROWS % HELD == 0);
    const bool leader = threadIdx.x % 128 == 0;
    const int line = thread.lane / 16 * 8 + thread.lane % 8;
    const int offset = line * 128 + ((thread.warp % 4 * 2 + thread.lane / 8 % 2) ^ thread.lane % 8) * 16;
    UNROLLED for (int box = 0; box < TILES * BLOCK_M / BOX_ROWS; ++box) {
        const int tile = box % TILES, top = box / TILES * BOX_ROWS;
        u8* buffer = shared().result_box(thread.group, box % HELD);
        if (leader) wait_until_boxes_are_read<HELD - 1>();
        warpgroup_sync(thread.group);
        UNROLLED for (int m = 0; m < BOX_ROWS; m += 16) {
            const float4 a = values(tile, (top + m) / 8), b = values(tile, (top + m) / 8 + 1);
            store_transposed(buffer + m * 128 + offset, narrow_pair<FLOAT16>(a.x, a.y), narrow_pair<FLOAT16>(a.z, a.w),
                             narrow_pair<FLOAT16>(b.x, b.y), narrow_pair<FLOAT16>(b.z, b.w));
        }
        publish_to_copy_engine();
        warpgroup_sync(thread.group);
        if (leader) store_box(args.y, job.n + (thread.group * TILES + tile) * 64, job.m + top, buffer);
    }
}

template <class Values> DEVICE void store_results(const Arguments& args, const Job& job, const Thread& thread, Values values) {
    if constexpr (X_ROW_SCALES) wait_for_floats(), warpgroup_sync(thread.warpgroup);
    if constexpr (SPLIT > 1) {
        store_split(args, job, thread, values);
    } else if constexpr (BOXES > 0) {
        store_boxes(args, job, thread, values);
    } else {
        UNROLLED for (int i = 0; i < TILES * BLOCK_M / 8; ++i) {
            const int n = job.n + (thread.group * TILES + i % TILES) * 64 + thread.row;
            store_chunk(args, job.m + i / TILES * 8 + thread.column, n, values(i % TILES, i / TILES));
        }
        if constexpr (X_ROW_SCALES) warpgroup_sync(thread.group);  // before the next job's scales replace these
    }
}
