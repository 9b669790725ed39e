// From a block's sums to y: scales, bias, the meeting of a split K, and the stores.
#pragma once
#include "gemm/sm90/ring.cuh"

// Fetched before the sums are computed, so that nothing waits for memory after them.
template <class Product> struct Finish {
    float scale[TILES][2], bias[TILES][2];

    __device__ Finish(const Arguments& args, const Job& job, const Thread& thread) {
        UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
            const Strip strip = strip_of(args, job, thread, i / 2);
            scale[i / 2][i % 2] = Product::row_scale(strip.weight, strip.row(thread.output(i % 2)));
        }
    }

    // Once the kernel before has ended. It may have made the bias.
    __device__ void start(const Arguments& args, const Job& job, const Thread& thread) {
        UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
            const Strip strip = strip_of(args, job, thread, i / 2);
            const u16* biases = job.begin == 0 ? strip.weight.bias : nullptr;
            const int n = strip.row(thread.output(i % 2));
            bias[i / 2][i % 2] = biases ? widen<FLOAT16>(biases[n], 0) : 0.0f;
            if (ADDS && args.gate) {
                const float gate = widen<FLOAT16>(args.gate[job.m / args.tokens * args.gate_stride + n], 0);
                scale[i / 2][i % 2] *= gate, bias[i / 2][i % 2] *= gate;
            }
        }
        if constexpr (X_ROW_SCALES) {
            for (int m = threadIdx.x % 128; m < BLOCK_M; m += 128)
                copy_piece(&rest().x_scales[thread.warpgroup][m], args.x_scales + min(job.m + m, args.rows - 1));
        }
    }

    // Chunk j of a tile: (row, column), (row, column + 1), (row + 8, column), (row + 8, column + 1).
    template <class Sum>
    __device__ float4 operator()(const Sum (&sums)[TILES][SUMS], int tile, int j, const Thread& thread) const {
        float values[4];
        UNROLLED for (int i = 0; i < 4; ++i) values[i] = float(sums[tile][4 * j + i]) * scale[tile][i / 2];
        float2 by = {1.0f, 1.0f};
        if constexpr (X_ROW_SCALES) by = reinterpret_cast<float2&>(rest().x_scales[thread.warpgroup][8 * j + thread.column]);
        if constexpr (NORMED) by.x *= rest().norms[8 * j + thread.column], by.y *= rest().norms[8 * j + thread.column + 1];
        return {values[0] * by.x + bias[tile][0], values[1] * by.y + bias[tile][0],
                values[2] * by.x + bias[tile][1], values[3] * by.y + bias[tile][1]};
    }
};

// `column` is that of the thread's first output, and `count` how many exist from there on.
DEVICE void store_chunk(const Arguments& args, u16* out, int m, int column, int count, float4 values) {
    const u32 pairs[2] = {narrow_pair<FLOAT16>(values.x, values.z), narrow_pair<FLOAT16>(values.y, values.w)};
    UNROLLED for (int i = 0; i < 2; ++i) {
        u16* to = out + u64(m + i) * args.stride + column;
        if (m + i < args.rows && count > 0) to[0] = pairs[i];
        if (m + i < args.rows && count > 8) to[8] = pairs[i] >> 16;
    }
}

DEVICE int chunks_owned_by(int rank) { return (CHUNKS - rank + SPLIT - 1) / SPLIT; }
DEVICE Inbox& inbox() { return *reinterpret_cast<Inbox*>(INBOX_IN_RING ? static_cast<void*>(shared_memory) : rest().inbox); }

// The blocks that share K deal out the chunks, and each waits for the parts of its own.
template <class Values> DEVICE void deal_chunks(const Thread& thread, Values values) {
    if constexpr (INBOX_IN_RING && CLUSTER > 1) cluster_arrive(), cluster_wait();
    else if constexpr (INBOX_IN_RING) computing_threads_sync();
    UNROLLED for (int i = 0; i < TILES * BLOCK_M / 8; ++i) {
        const u32 tile = thread.group * TILES + i % TILES;
        const u32 chunk = i / TILES * CHUNKS_ACROSS + tile / FACTORS * 4 + thread.warp % 4;
        float4* to = &inbox()[chunk / SPLIT][tile % FACTORS][part_of_k() * TEAMS + thread.team][thread.lane];
        if constexpr (CLUSTER > 1) send(chunk % SPLIT * CREW + place_in_crew(), to, values(i % TILES, i / TILES), rest().delivered);
        else *to = values(i % TILES, i / TILES);
    }
    if constexpr (CLUSTER > 1) rest().delivered.wait(0);
    else computing_threads_sync();
}

// A thread's share of the chunk in one slot of this block's inbox.
struct Chunk {
    int slot, lane, m, column, count;

    __device__ Chunk(const Arguments& args, const Job& job, const Thread& thread, int slot) : slot(slot), lane(thread.lane) {
        const u32 chunk = slot * SPLIT + part_of_k(), across = chunk % CHUNKS_ACROSS, offset = across % 4 * 16 + lane / 4;
        const Strip strip = strip_at(args, job.n + across / 4 * FACTORS * 64);
        m = job.m + chunk / CHUNKS_ACROSS * 8 + thread.column, column = strip.column + offset, count = strip.count - offset;
    }

    // The parts are added in rank order, so bits repeat.
    __device__ float4 total(int factor = 0) const {
        float4 total = inbox()[slot][factor][0][lane];
        UNROLLED for (int part = 1; part < PARTS; ++part) {
            const float4 more = inbox()[slot][factor][part][lane];
            total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
        }
        return total;
    }

    __device__ void store(const Arguments& args, u16* out, float4 values) const { store_chunk(args, out, m, column, count, values); }
};

// Boxes of BOX_ROWS x 64 are filled in shared memory. The copy engine stores them while the next job starts.
template <class Fill, class Send> DEVICE void store_boxes(const Job& job, const Thread& thread, Fill fill, Send send) {
    constexpr int HELD = BOXES ? BOXES : 1;
    static_assert(!BOXES || TILES * BLOCK_M / BOX_ROWS % HELD == 0);
    const bool leader = threadIdx.x % 128 == 0;
    UNROLLED for (int box = 0; box < TILES * BLOCK_M / BOX_ROWS; ++box) {
        const int tile = box % TILES, top = box / TILES * BOX_ROWS;
        u8* buffer = shared().result_box(thread.group, box % HELD);
        if (leader) wait_until_boxes_are_read<HELD - 1>();
        warpgroup_sync(thread.group);
        fill(buffer, tile, top);
        publish_to_copy_engine();
        warpgroup_sync(thread.group);
        if (leader) send(job.n + (thread.group * TILES + tile) * 64, top, buffer);
    }
}

// Or what depends on it is computed once, and holds registers while the sums need them all.
DEVICE int unhoisted(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// Fills a box with the transposed values.
template <class Values> DEVICE auto box_of_floats(const Thread& thread, Values values) {
    const int lane = unhoisted(thread.lane), line = lane / 16 * 8 + lane % 8;
    const int offset = line * 128 + ((thread.warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
    return [=](u8* box, int tile, int top) {
        UNROLLED for (int m = 0; m < BOX_ROWS; m += 16) {
            const float4 a = values(tile, (top + m) / 8), b = values(tile, (top + m) / 8 + 1);
            store_transposed(box + m * 128 + offset, narrow_pair<FLOAT16>(a.x, a.y), narrow_pair<FLOAT16>(a.z, a.w),
                             narrow_pair<FLOAT16>(b.x, b.y), narrow_pair<FLOAT16>(b.z, b.w));
        }
    };
}

// Stores y as it is. fused.cuh and by_image.cuh have the other endings.
struct PlainEnding {
    __device__ PlainEnding(const Arguments&, const Job&, const Thread&) {}
    __device__ void start(const Arguments&, const Job&, const Thread&) {}

    template <class Values> __device__ void store(const Arguments& args, const Job& job, const Thread& thread, Values values) const {
        if constexpr (SPLIT > 1) {
            deal_chunks(thread, values);
            _Pragma("unroll 2") for (int slot = thread.warp; slot < chunks_owned_by(part_of_k()); slot += WARPS * TEAMS) {
                const Chunk chunk(args, job, thread, slot);
                chunk.store(args, args.out, chunk.total());
            }
        } else if constexpr (BOXES > 0) {
            const auto send = [&](int column, int top, const u8* box) { store_box(args.y, column, job.m + top, box); };
            store_boxes(job, thread, box_of_floats(thread, values), send);
        } else {
            UNROLLED for (int i = 0; i < TILES * BLOCK_M / 8; ++i) {
                const int n = job.n + (thread.group * TILES + i % TILES) * 64 + thread.row;
                store_chunk(args, args.out, job.m + i / TILES * 8 + thread.column, n, args.outputs - n, values(i % TILES, i / TILES));
            }
            if constexpr (X_ROW_SCALES) warpgroup_sync(thread.group);  // before the next job's scales replace these
        }
    }
};
