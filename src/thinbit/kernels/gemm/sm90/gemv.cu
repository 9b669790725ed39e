// GEMV: y = x @ dequantize(w).T for one row of bfloat16 or float16 x. Bound by reading w, which takes about half the
// instructions of weight_only.cu to keep up with.
//
// No code is scaled before the tensor core. That has 8 columns for rows of x, so each group of a tile gets a column,
// which holds x inside the group and zero elsewhere. The groups' sums then come out apart, and are scaled in float32.
#include "gemm/sm90/dequantize.cuh"
#include "gemm/sm90/gemm.cuh"

// int4 codes are taken as they are, which reads as multiples of the smallest subnormal.
constexpr bool NIBBLES = INTEGER && BITS == 4;
constexpr int SHORTFALL = NIBBLES ? BIAS + FRACTION - 1 : DEFICIT;
// bfloat16 x is multiplied by 2^LIFT, or its products with such values would underflow.
constexpr int LIFT = SHORTFALL > 64 ? 64 : 0;
constexpr int OWN_GROUPS = SCALES == 8 ? 2 : 1;  // of the two columns that a thread holds

struct Gemv {
    using Accumulator = float;

    // Memory serves requests in order. With more on their way than it needs to stay busy, the kernel before this one
    // would wait microseconds for each input and each cold instruction, so a block has only `in_flight_kb` under way.
    DEVICE void stream_weights(const Operands& gemm, const Work& work) {
        const u64 policy = cache_policy(true);
        const int allowed = min(max(gemm.in_flight_kb * 1024 / (WARPGROUPS * TILES * DEPTH * TILE_BYTES), 1), STAGES);
        PipelineState<1> pipeline, oldest;
        _Pragma("unroll 1") for (int k = work.begin; k < work.end; k += DEPTH, pipeline.advance()) {
            if (k >= work.begin + allowed * DEPTH) oldest.wait_until_full(), oldest.advance();
            pipeline.wait_until_empty();
            const int count = min(DEPTH, work.end - k);
            Barrier& landed = extras().full[pipeline.stage];
            landed.arrive_expecting(WARPGROUPS * TILES * count * TILE_BYTES);
            UNROLLED for (int tile = 0; tile < WARPGROUPS * TILES; ++tile)
                copy_packed(gemm, shared().w(pipeline.stage, tile), weight_tile(gemm, work.n + tile * 64), k, landed, policy, count);
        }
        if (gemm.early_launch == 2) let_next_kernel_start();
    }

    DEVICE float row_scale(const Weight& weight, int n) {
        return (GROUP == 0 || E4M3_SCALES ? weight.scales[n] : 1.0f) * power_of_two(SHORTFALL - LIFT);
    }

    DEVICE u32 raw(const PackedTile& packed, int r) {
        return NIBBLES ? packed.words[r / 4] >> r / 2 % 2 * 8 & twice(15 << r % 2 * 4) : unscaled(packed, r, 0);
    }

    // The scales of one row for this thread's columns. `index` counts the tile's scales.
    DEVICE float2 scales_at(const u8* packed, int index) {
        const u8* from = packed + CODE_BYTES + index * SCALE_BYTES;
        if constexpr (E4M3_SCALES) {
            u32 pair;
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(*reinterpret_cast<const u16*>(from)));
            return {to_float<true>(pair, 0), to_float<true>(pair, 1)};
        }
        if constexpr (SCALE_BYTES == 4) return {*reinterpret_cast<const float*>(from), 0};
        return {as_float(E8M0_SCALES ? *from << 23 : *reinterpret_cast<const u16*>(from) << 16), 0};
    }

    // Calls visit(where, index in x) for this thread's eights of the block's part of x.
    template <class Visit> DEVICE void for_own_eights(const Work& work, const Thread& thread, Visit visit) {
        const int first = (work.begin - thread.slice) * 16;
        UNROLLED for (int i = 0; i < ceil_div(ROW_BYTES / 16, CONSUMER_WARPS * 32); ++i) {
            const int index = i * CONSUMER_WARPS * 32 + threadIdx.x;
            if (first + index < work.end * 16) visit(reinterpret_cast<uint4*>(shared().x[0])[index], first + index);
        }
    }

    DEVICE void fetch_row(const Operands& gemm, const Work& work, const Thread& thread) {
        const int eights = gemm.inputs / 8;
        for_own_eights(work, thread, [&](uint4& to, int index) { cp_async(&to, gemm.x + min(index, eights - 1), index < eights); });
    }

    DEVICE void multiply(const Operands&, const Work& work, const Thread& thread, Pipeline& pipeline, Accumulator (&acc)[TILES][ACCUMULATORS]) {
        const int pair = threadIdx.x % 128 / 4, group = min(thread.lane % 4 * OWN_GROUPS, SCALES - 1);
        // Lane 8j + c gives the address of column c for the j-th 8 of each 32 values.
        u32 addresses[4], steps[4];
        UNROLLED for (int i = 0; i < 4; ++i) {
            const int eight = 4 * i + thread.lane / 8;
            const bool inside = thread.lane % 8 == eight * SCALES / 16 * (2 / OWN_GROUPS);
            addresses[i] = inside ? shared_address(shared().x[0] + thread.slice * 256 + eight * 16) : shared_address(&extras().zeros);
            steps[i] = inside ? SLICES * 256 : 0;
        }
        cp_async_wait();
        if constexpr (LIFT > 0) {
            constexpr u32 BY = pair_of_power(LIFT);
            for_own_eights(work, thread, [](uint4& x, int) { x = {times(x.x, BY), times(x.y, BY), times(x.z, BY), times(x.w, BY)}; });
        }
        consumers_sync();
        _Pragma("unroll 1") for (int k = work.begin; k < work.end; k += SLICES, pipeline.advance()) {
            u32 x[4][4];
            UNROLLED for (int i = 0; i < 4; ++i) load_fragments(x[i], addresses[i]), addresses[i] += steps[i];
            pipeline.wait_until_full();
            PackedTile packed_tiles[TILES];
            float2 scales[TILES][2];
            u32 zero_points[TILES];
            UNROLLED for (int tile = 0; tile < TILES; ++tile) {
                const u8* packed = shared().w(pipeline.stage, thread.group * TILES + tile) + thread.slice * TILE_BYTES;
                packed_tiles[tile].load(packed);
                UNROLLED for (int row = 0; row < (GROUP ? 2 : 0); ++row) scales[tile][row] = scales_at(packed, (2 * pair + row) * SCALES + group);
                zero_points[tile] = ZERO_POINT ? packed[CODE_BYTES + 128 * SCALE_WORDS + pair * SCALES + group] : SYMMETRIC_ZEROS;
            }
            Pipeline::release(pipeline.stage, thread.lane);

            float partial[TILES][4] = {}, of_x[4] = {};
            UNROLLED for (int step = 0; step < 8; ++step) {
                const u32 low = x[step / 2][step % 2 * 2], high = x[step / 2][step % 2 * 2 + 1];
                UNROLLED for (int tile = 0; tile < TILES; ++tile) {
                    const auto w = [&](int i) { return raw(packed_tiles[tile], 4 * step + i); };
                    warp_mma<FLOAT16>(partial[tile], w(0), w(1), w(2), w(3), low, high);
                }
                if constexpr (NIBBLES) warp_mma<FLOAT16>(of_x, twice(1), twice(1), twice(1), twice(1), low, high);
            }
            UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
                const int tile = i / 2, row = i % 2;
                float first = partial[tile][2 * row];
                if constexpr (NIBBLES) {  // the second row's codes were 16 times too large
                    const float zero = as_float(mask_or(zero_points[tile], 15 << 4 * row, 0x4B000000)) - 8388608.0f;
                    first = (first - zero * of_x[0]) * (row ? 0.0625f : 1.0f);
                }
                acc[tile][2 * row] += GROUP ? first * scales[tile][row].x : first;
                if constexpr (OWN_GROUPS == 2) acc[tile][2 * row] += partial[tile][2 * row + 1] * scales[tile][row].y;
            }
        }
        UNROLLED for (int i = 0; i < (SCALES > 1 ? 4 * TILES : 0); ++i) {
            float& sum = acc[i / 4][i / 2 % 2 * 2];
            sum += __shfl_xor_sync(~0u, sum, 1 + i % 2);
        }
    }
};

GEMM_KERNEL(gemv, Gemv)
