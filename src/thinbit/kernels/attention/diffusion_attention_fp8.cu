// softmax(q @ k.T * factor) @ v with both matmuls in 8 bits: queries and keys in int8, weights and values in e4m3. Bound by
// the tensor cores.
//
// Blocks are persistent. One thread copies the tiles of quantize_kv.cu into a multi-stage pipeline. Each of GROUPS consumer
// warpgroups quantizes 64 queries and keeps them. Three groups hide each other's softmax. Two have the registers to start their
// next scores together with the values' MMA.
//
// At this rate the exponentials would take as long as the MMAs, so there are none: an e4m3 code is nearly 8 times its value's
// logarithm, so a weight's code is a linear function of its score. That is within 4% of the exponential, besides the 4% of
// rounding, and the softmax divides by the sum of those same weights.
//
// Each tile's weights are relative to the row's maximum in that tile, so a long tail of small ones does not underflow. FP8
// tensor cores keep about 14 bits of an accumulator, so each tile's result is promoted to float32.
#include "attention/diffusion_fp8.cuh"
#include "attention/diffusion_store.cuh"
#include "gemm/sm90/stage.cuh"

struct Arguments {
    Tokens q;
    const KeyTile* tiles;
    const HeadStatistics* statistics;
    const int* key_counts;  // if given, each batch attends to only this many of its keys
    void* out;
    BoundedScale bounded;
    int batch, heads, queries, keys;
    int out_stride;  // with CODES
    float factor;    // with log2(e)
};

constexpr u32 TOP_CODE = 126;  // 448, where the linear function's error is its mean
constexpr float HEADROOM = 16;  // how far a tile's maximum may pass the one that the accumulators are relative to
constexpr int JOB_QUERIES = 64 * GROUPS;

struct Shared {
    KeyTile tiles[STAGES];
    u8 q[GROUPS][64 * KEY_BYTES];
    Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);
DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

// Neighbouring jobs share a head, and so its tiles in L2.
struct Job {
    int first, head, batch;

    __device__ Job(const Arguments& args, u32 index) {
        const u32 down = ceil_div(args.queries, JOB_QUERIES);
        first = index % down * JOB_QUERIES;
        head = index / down % args.heads, batch = index / down / args.heads;
    }
    __device__ int tiles(const Arguments& args) const { return ceil_div(args.key_counts ? args.key_counts[batch] : args.keys, KEYS); }
    DEVICE int count(const Arguments& args) { return args.batch * args.heads * ceil_div(args.queries, JOB_QUERIES); }
};

DEVICE void copy_tiles(const Arguments& args) {
    Stage next;
    for (int index = blockIdx.x; index < Job::count(args); index += gridDim.x) {
        const Job job(args, index);
        const KeyTile* from = args.tiles + u64(job.batch * args.heads + job.head) * ceil_div(args.keys, KEYS);
        _Pragma("unroll 1") for (int left = job.tiles(args); left > 0; --left, ++from, next.advance()) {
            Barrier& landed = shared().full[next.index];
            shared().empty[next.index].wait(next.parity ^ 1);
            landed.arrive_expecting(sizeof(KeyTile));
            bulk_copy(&shared().tiles[next.index], from, sizeof(KeyTile), landed, cache_policy(false));
        }
    }
}

// The wgmma descriptor of one step of a `swizzled` matrix.
template <int ROW_BYTES> DEVICE u64 step_of(const void* matrix, int step) {
    return u64((ROW_BYTES == 128 ? 1u : 2u) << 30 | 8 * ROW_BYTES / 16) << 32 | (Descriptor(matrix).low + 2 * step);
}

// Read anew where it is made. Or the compiler would compute addresses once for all jobs, and spill them.
struct Thread {
    u32 index, lane, line;

    __device__ Thread() {
        asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
        index %= 128, lane = index % 32, line = index / 32 * 16 + lane / 4;
    }
};

// What turns a tile's sums into the accumulators' units.
struct TileScales {
    float row_max[2], value;
};

// One warpgroup's share of a job. Of every 8 columns a thread holds two, in a row and in the row 8 below.
struct Queries {
    const int group;
    Stage stage;
    u32 weights[KEYS / 32][4];
    float acc[HEAD / 2], row_max[2], row_sum[2], factors[2];

    __device__ Queries(int group) : group(group) {}

    __device__ const u16* query_row(const Arguments& args, const Job& job, int line) const {
        return reinterpret_cast<const u16*>(args.q.row(job.batch, min(job.first + group * 64 + line, args.queries - 1))) + job.head * HEAD;
    }

    __device__ void prefetch_queries(const Arguments& args, const Job& job) const {
        const Thread thread;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(query_row(args, job, thread.index / 2) + thread.index % 2 * (HEAD / 2)));
    }

    // Of every 16 channels a thread takes four.
    __device__ void quantize_queries(const Arguments& args, const Job& job) {
        const Thread thread;
        const float* balance = args.statistics[job.batch * args.heads + job.head].balance;
        float values[2][STEPS][8], amax[2] = {};
        u32 q[STEPS][4];
        UNROLLED for (int i = 0; i < 2 * STEPS; ++i) {
            const int channel = 16 * i + thread.lane % 4 * 4, inside = min(channel, HEAD - 4);
            const auto by = *reinterpret_cast<const Vector<float, 4>*>(balance + inside);
            UNROLLED for (int row = 0; row < 2; ++row) {
                const auto four = *reinterpret_cast<const Vector<u32, 2>*>(query_row(args, job, thread.line + 8 * row) + inside);
                UNROLLED for (int j = 0; j < 4; ++j) {  // past the head, the keys are zeros
                    const float value = values[row][i / 2][i % 2 * 4 + j] = to_float<FLOAT16>(four.at[j / 2], j % 2) * by.at[j];
                    amax[row] = larger(amax[row], fabsf(value));
                }
            }
        }
        UNROLLED for (int row = 0; row < 2; ++row) {
            const float scale = scale_for(amax_across<4>(amax[row]), 127), factor = __fdividef(1, scale);
            factors[row] = scale * args.factor;
            UNROLLED for (int step = 0; step < STEPS; ++step) {
                UNROLLED for (int j = 0; j < 8; ++j) values[row][step][j] *= factor;
                const u64 codes = to_codes(values[row][step]);
                q[step][row] = codes, q[step][2 + row] = codes >> 32;
            }
        }
        warpgroup_sync(group);
        UNROLLED for (int i = 0; i < 4 * STEPS; ++i)
            *reinterpret_cast<u32*>(shared().q[group] + swizzled<KEY_BYTES>(thread.line + i % 2 * 8, i / 2 * 16 + thread.lane % 4 * 4)) = q[i / 4][i % 4];
        fence_async_proxy();
        warpgroup_sync(group);
    }

    __device__ void start_scores(int (&scores)[KEYS / 2]) {
        mma_begin();
        UNROLLED for (int step = 0; step < STEPS; ++step)
            mma(scores, step_of<KEY_BYTES>(shared().q[group], step), step_of<KEY_BYTES>(shared().tiles[stage.index].k, step), 0, step > 0);
        mma_commit();
    }

    __device__ void start_sums(float (&sums)[HEAD / 2 + 4], int index) {
        UNROLLED for (int step = 0; step < KEYS / 32; ++step) pin(weights[step]);
        mma_begin();
        UNROLLED for (int step = 0; step < KEYS / 32; ++step) mma(sums, weights[step], step_of<KEYS>(shared().tiles[index].v, step), step > 0);
        mma_commit();
    }

    // Every lane has read the tile's scales, and so arrives.
    __device__ void release(int index) const { shared().empty[index].arrive(true); }

    // The bits of an integer under 2^23 are those of a subnormal float, in units of the smallest. So one multiply-add scales it
    // and rounds it to an integer again, and a negative result reads as a negative integer.
    __device__ TileScales scores_to_codes(int (&scores)[KEYS / 2], float2 scales) const {
        TileScales tile = {{}, scales.y};
        int top[2];
        UNROLLED for (int row = 0; row < 2; ++row) {
            int own[2];
            UNROLLED for (int i = 0; i < KEYS / 8; ++i) {
                const int a = scores[4 * i + 2 * row], b = scores[4 * i + 2 * row + 1];
                own[i % 2] = i < 2 ? max(a, b) : max(max(a, b), own[i % 2]);
            }
            top[row] = max(own[0], own[1]);
        }
        UNROLLED for (int i = 0; i < 4; ++i) top[i % 2] = max(top[i % 2], __shfl_xor_sync(~0u, top[i % 2], 1 + i / 2));
        UNROLLED for (int row = 0; row < 2; ++row) {
            const float by = factors[row] * scales.x, slope = -8 * by;
            tile.row_max[row] = top[row] * by;
            UNROLLED for (int i = 0; i < KEYS / 4; ++i) {
                int& score = scores[i / 2 * 4 + 2 * row + i % 2];
                score = as_bits(fmaf(as_float(top[row] - score), slope, as_float(TOP_CODE)));
            }
        }
        return tile;
    }

    __device__ void pack_weights(const int (&codes)[KEYS / 2]) {
        UNROLLED for (int i = 0; i < KEYS / 8; ++i) {
            const int* four = codes + i / 2 * 8 + i % 2 * 2;
            asm("{ .reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0; cvt.pack.sat.u8.s32.b32 %0, %2, %1, high; }"
                : "=r"(weights[i / 4][i % 4]) : "r"(four[0]), "r"(four[1]), "r"(four[4]), "r"(four[5]));
        }
    }

    __device__ void make_room_for(const TileScales& tile) {
        if (__any_sync(~0u, fmaxf(tile.row_max[0] - row_max[0], tile.row_max[1] - row_max[1]) > HEADROOM)) {
            UNROLLED for (int row = 0; row < 2; ++row) {
                const float new_max = fmaxf(row_max[row], tile.row_max[row]), rescale = exp2_approx(row_max[row] - new_max);
                row_max[row] = new_max, row_sum[row] *= rescale;
                UNROLLED for (int i = 0; i < HEAD / 4; ++i) acc[i / 2 * 4 + 2 * row + i % 2] *= rescale;
            }
        }
    }

    __device__ void promote(const float (&sums)[HEAD / 2 + 4], const TileScales& tile) {
        UNROLLED for (int row = 0; row < 2; ++row) {
            const float weight = exp2_approx(tile.row_max[row] - row_max[row]), by = weight * tile.value;
            row_sum[row] += sums[HEAD / 2 + 2 * row] * weight;
            UNROLLED for (int i = 0; i < HEAD / 4; ++i) acc[i / 2 * 4 + 2 * row + i % 2] += sums[i / 2 * 4 + 2 * row + i % 2] * by;
        }
    }

    __device__ TileScales weigh_tile() {
        int scores[KEYS / 2];
        shared().full[stage.index].wait(stage.parity);
        start_scores(scores);
        const float2 scales = shared().tiles[stage.index].scales();
        mma_wait<0>(), pin(scores);
        const TileScales tile = scores_to_codes(scores, scales);
        pack_weights(scores);
        return tile;
    }

    __device__ void add_tile(const TileScales& tile) {
        float sums[HEAD / 2 + 4];
        start_sums(sums, stage.index), make_room_for(tile), mma_wait<0>(), pin(sums);
        release(stage.index), stage.advance();
        promote(sums, tile);
    }

    __device__ void add_tile_and_weigh_next(TileScales& tile) {
        int scores[KEYS / 2];
        float sums[HEAD / 2 + 4];
        const int before = stage.index;
        stage.advance();
        shared().full[stage.index].wait(stage.parity);
        start_scores(scores), start_sums(sums, before);
        const float2 scales = shared().tiles[stage.index].scales();
        mma_wait<1>(), pin(scores);
        const TileScales next = scores_to_codes(scores, scales);
        pin(scores);
        make_room_for(tile);  // its branch also keeps the assembler from moving the wait up
        mma_wait<0>(), pin(sums);
        release(before);
        pack_weights(scores);
        promote(sums, tile);
        tile = next;
    }

    __device__ void run(const Arguments& args, int index) {
        int left = __shfl_sync(~0u, Job(args, index).tiles(args), 0);
        quantize_queries(args, Job(args, index));
        if (const int next = index + gridDim.x; next < Job::count(args)) prefetch_queries(args, Job(args, next));
        UNROLLED for (int i = 0; i < HEAD / 2; ++i) acc[i] = 0;
        UNROLLED for (int row = 0; row < 2; ++row) row_max[row] = -1e38f, row_sum[row] = 0;
        if constexpr (GROUPS == 2) {
            TileScales tile = weigh_tile();
            _Pragma("unroll 1") for (; left > 1; --left) add_tile_and_weigh_next(tile);
            add_tile(tile);
        } else {
            _Pragma("unroll 1") for (; left > 0; --left) add_tile(weigh_tile());
        }
        asm volatile("" : "+r"(index));  // or the job would stay in registers throughout
        const Job job(args, index);
        const Thread thread;
        const int query = job.first + group * 64 + thread.line;
        if constexpr (CODES) store_codes(args, job, query, thread.lane, acc, row_sum);
        else store_floats(args, job, query, thread.lane, acc, row_sum);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) diffusion_attention_fp8(const __grid_constant__ Arguments args) {
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (threadIdx.x == 0) {
        UNROLLED for (int i = 0; i < STAGES; ++i) shared().full[i].init(1), shared().empty[i].init(GROUPS * 128);
        fence_barrier_init();
    }
    __syncthreads();
    wait_for_earlier_kernels();
    if (group == GROUPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x / 32 == 4 * GROUPS && elected()) copy_tiles(args);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 240 : 160));
        Queries queries(group);
        for (int index = blockIdx.x; index < Job::count(args); index += gridDim.x) queries.run(args, index);
    }
}
