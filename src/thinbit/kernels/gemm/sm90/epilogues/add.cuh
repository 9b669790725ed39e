// Stores residual + gate * result. The result is rounded first, as it would be on its way through memory.
#include "gemm/sm90/store.cuh"

struct Epilogue : TileEpilogue {
    const u16* residual;  // with the shape and stride of y
    const float* gate;    // one for each output; null stands for ones

    __device__ void load(const Operands& gemm, const Work& work, const Thread& thread, Scaling& scaling) const {
        UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
            if (!gate) break;
            const float factor = gate[own_tile(gemm, work, thread, i / 2).row(thread.output(i % 2))];
            scaling.scale[i / 2][i % 2] *= factor, scaling.bias[i / 2][i % 2] *= factor;
        }
        // The residual reaches L2 during the mainloop.
        _Pragma("unroll 1") for (int i = threadIdx.x % 128; i < TILES * BLOCK_M; i += 128) {
            const int m = work.m + i / TILES, n = work.n + (thread.group * TILES + i % TILES) * 64;
            if (m < gemm.rows && n < gemm.outputs) asm volatile("prefetch.global.L2 [%0];" ::"l"(residual + u64(m) * gemm.y_stride + n));
        }
    }

    static __device__ u32 add_pairs(u32 a, u32 b) {
        if constexpr (FLOAT16) asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        else asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        return a;
    }

    __device__ void store_sum(const Operands& gemm, const Fragment& at, float4 y) const {
        const auto sum = [&](float value, int down, int across) {
            const bool inside = at.m + down < gemm.rows && across < at.count;
            const u32 old = inside ? residual[u64(at.m + down) * gemm.y_stride + at.column + across] : 0;
            return to_float<FLOAT16>(to_halves<FLOAT16>(value, 0), 0) + to_float<FLOAT16>(old, 0);
        };
        at.store(gemm, gemm.y, {sum(y.x, 0, 0), sum(y.y, 1, 0), sum(y.z, 0, 8), sum(y.w, 1, 8)});
    }

    template <class Values> __device__ void store(const Operands& gemm, const Work& work, const Thread& thread, Values values) const {
        if constexpr (SPLIT_K > 1) {
            scatter_partials(thread, values);
            _Pragma("unroll 2") for (int slot = thread.warp; slot < own_fragments(); slot += CONSUMER_WARPS)
                store_sum(gemm, fragment_in(slot, gemm, work, thread), reduce(slot, 0, thread));
        } else if constexpr (BOXES > 0) {
            // Accumulators lie across y's rows, so the sum is taken in the box: a thread has 8 columns of every 16th row.
            constexpr int TURNS = ceil_div(BOX_ROWS, 16);
            const auto results = box_of_floats(thread, values);
            const int place = unhoisted(threadIdx.x % 128), line = place / 8, eight = place % 8;
            const auto fill = [&](u8* box, int tile, int top) {
                const int m = work.m + top + line, n = work.n + (thread.group * TILES + tile) * 64 + eight * 8;
                uint4 old[TURNS];
                UNROLLED for (int i = 0; i < TURNS; ++i) {
                    const uint4* from = reinterpret_cast<const uint4*>(residual + u64(m + 16 * i) * gemm.y_stride + n);
                    old[i] = m + 16 * i < gemm.rows && n < gemm.outputs ? __ldcg(from) : uint4{};
                }
                results(box, tile, top);
                warpgroup_sync(thread.group);
                UNROLLED for (int i = 0; i < TURNS; ++i) {
                    if (BOX_ROWS % 16 && line + 16 * i >= BOX_ROWS) break;
                    uint4& y = *reinterpret_cast<uint4*>(box + (line + 16 * i) * 128 + (eight ^ line % 8) * 16);
                    const uint4 own = y;
                    y = {add_pairs(own.x, old[i].x), add_pairs(own.y, old[i].y), add_pairs(own.z, old[i].z), add_pairs(own.w, old[i].w)};
                }
            };
            const auto send = [&](int column, int top, const u8* box) { tma_store(gemm.y_map, column, work.m + top, box); };
            store_boxes(work, thread, fill, send);
        } else {
            UNROLLED for (int i = 0; i < TILES * BLOCK_M / 8; ++i) {
                const int n = work.n + (thread.group * TILES + i % TILES) * 64 + thread.row;
                store_sum(gemm, {work.m + i / TILES * 8 + thread.column, n, gemm.outputs - n}, values(i % TILES, i / TILES));
            }
            if constexpr (X_ROW_SCALES) warpgroup_sync(thread.group);  // before the next tile's scales replace these
        }
    }
};
