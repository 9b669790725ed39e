// Stream-K's exchange of accumulators through global memory. TileScheduler says which block has which part of K.
//
// Each warp passes its own to the same warp of the block that finishes the tile. That block has a higher index, so
// whatever it waits for has started. It adds the parts in a fixed order.
#pragma once
#include "gemm/sm90/scheduler.cuh"

// The workspace is not cleared beforehand, so a flag is 64 arbitrary bits, which its reader erases.
constexpr u64 PARTIAL_IS_READY = 0x9E3779B97F4A7C15;
constexpr int PARTIAL_VECTORS = TILES * ACCUMULATORS / 4;

struct WarpPartial {
    uint4 vectors[PARTIAL_VECTORS][32];
    alignas(128) u64 flag;
};

DEVICE WarpPartial& warp_partial(u8* workspace, int block, const Thread& thread) {
    return reinterpret_cast<WarpPartial*>(workspace)[block * WARPS + thread.warp];
}

DEVICE u32 as_bits(int value) { return value; }
DEVICE void add_bits(float& to, u32 bits) { to += as_float(bits); }
DEVICE void add_bits(int& to, u32 bits) { to += bits; }

template <class Accumulator> DEVICE void send_partial(u8* workspace, const Thread& thread, const Accumulator* acc) {
    WarpPartial& to = warp_partial(workspace, blockIdx.x, thread);
    UNROLLED for (int i = 0; i < PARTIAL_VECTORS; ++i) {
        const Accumulator* four = acc + 4 * i;
        __stcg(&to.vectors[i][thread.lane], uint4{as_bits(four[0]), as_bits(four[1]), as_bits(four[2]), as_bits(four[3])});
    }
    __syncwarp();
    if (thread.lane == 0) asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(&to.flag), "l"(PARTIAL_IS_READY) : "memory");
}

template <class Accumulator> DEVICE void add_partials(u8* workspace, const Work& work, const Thread& thread, Accumulator* acc) {
    constexpr int IN_FLIGHT = WARPGROUPS < 3 && PARTIAL_VECTORS <= 32 ? 16 : 8;
    _Pragma("unroll 1") for (int before = 1; before <= work.helpers; ++before) {
        WarpPartial& from = warp_partial(workspace, blockIdx.x - before * CLUSTER, thread);
        u64 flag = 0;
        for (int polls = 0; flag != PARTIAL_IS_READY; ++polls) {
            if (polls == 1 << 24) __trap();
            asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(flag) : "l"(&from.flag) : "memory");
        }
        __syncwarp();
        if (thread.lane == 0) from.flag = 0;
        UNROLLED for (int i = 0; i < PARTIAL_VECTORS; ++i) {
            const uint4 four = __ldcg(&from.vectors[i][thread.lane]);
            add_bits(acc[4 * i], four.x), add_bits(acc[4 * i + 1], four.y), add_bits(acc[4 * i + 2], four.z), add_bits(acc[4 * i + 3], four.w);
            if (i % IN_FLIGHT == IN_FLIGHT - 1) __syncwarp();
        }
    }
}

// After the mainloop. False if the tile's end is another block's.
template <class Accumulator> DEVICE bool finishes_tile(u8* workspace, const TileScheduler& tiles, const Work& work, const Thread& thread, Accumulator* acc) {
    if constexpr (STREAM_K) {
        if (work.end < tiles.stages) return send_partial(workspace, thread, acc), false;
        add_partials(workspace, work, thread, acc);
    }
    return true;
}
