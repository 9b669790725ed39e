// The GEMM of many_rows.cu on 8-bit tensor cores: x and w are both fp8 or both int8, with a scale for each row or for every
// 128 columns. Bound by reading the experts up to about 128 rows for each, and by L2 and the tensor cores past that.
//
// Blocks are persistent, and a job is one group's rows by four tiles of 64 weight rows. A producer warpgroup gathers the rows
// into a multi-stage pipeline. Two consumer warpgroups take two tiles each, with the narrowest instruction that covers the
// group. With GATED, those are a tile of the gate and the same tile of up, and y is their activation.
//
// The weight is in the tiled layout, whose order of columns suits 16-bit operands, so x is quantized with each 16 columns
// interleaved to match. Accumulators are promoted as in eight_bit.cu.
#include "gemm/sm90/grouped/groups.cuh"
#include "gemm/sm90/layout.cuh"
#include "gemm/sm90/ptx.cuh"
#include "elementwise/activation.cuh"
#include "gemm/sm90/stage.cuh"

struct Arguments {
    const u8* tiles;
    const float* row_scales;
    const uint4* x;  // sixteen codes each
    const float* x_scales;
    const int* order;
    const Group* groups;
    u16* y;
    int repeats, inputs, outputs, group_count;
    int scale_stride;  // of x's, from one 128 columns to the next
};

using Partial = Choice<EXPONENT_BITS == 0, int, float>::Type;
using Accumulator = Choice<PROMOTE_STEPS == 0, Partial, float>::Type;

struct alignas(16) Job {
    int count;  // 0 after the last job
    int span;
    int has_expert;
};

// What a stage holds besides codes. `job` comes with a job's first stage, and what the epilogue needs with its last.
struct Extras {
    Job job;
    float x_scales[SLOTS], w_scales[4][64];
    int rows[SLOTS];
};

struct Shared {
    uint4 x[STAGES][SLOTS][8];
    u8 w[STAGES][4][TILE_BYTES];
    Extras extras[STAGES];
    Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES && SLOTS * 128 <= 2 * TILE_BYTES);
DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

DEVICE int columns_of_y(const Arguments& args) { return args.outputs / (GATED ? 2 : 1); }

// Which of the expert's tiles is a job's i-th. One past the end repeats the last, and is not stored.
DEVICE int tile_at(const Arguments& args, int span, int i) {
    const int tiles = ceil_div(columns_of_y(args), 64);
    return GATED ? i % 2 * tiles + min(2 * span + i / 2, tiles - 1) : min(4 * span + i, tiles - 1);
}

// BAND groups take the same weight rows together, so that an expert with several is read from memory once.
// An empty slot keeps what it holds: that reaches only its own accumulators, which are not stored.
DEVICE void produce(const Arguments& args) {
    const int thread = threadIdx.x % 128, lane = thread % 32, warp = __shfl_sync(~0u, thread / 32, 0);
    const int n_tiles = ceil_div(args.outputs, 64), across = ceil_div(args.inputs, 128);
    const u32 spans = ceil_div(n_tiles, 4), jobs = args.group_count * spans;
    const auto group_of = [&](u32 index) { return index < jobs ? args.groups[index / BAND / spans * BAND + index % BAND] : Group{}; };
    Stage stage;
    Group next = group_of(blockIdx.x);
    _Pragma("unroll 1") for (u32 index = blockIdx.x; index < jobs; index += gridDim.x) {
        // The shuffles let the compiler keep these in uniform registers.
        const Group group = {__shfl_sync(~0u, next.expert, 0), __shfl_sync(~0u, next.start, 0), __shfl_sync(~0u, next.count, 0)};
        const int place = group.start + thread, row = thread < group.count ? args.order[place] : 0;
        next = group_of(index + gridDim.x);
        if (group.count == 0) continue;
        const int span = index / BAND % spans, expert = min(group.expert, EXPERTS - 1);
        const u32 token = u32(row) / args.repeats;
        const u8* tile = args.tiles + (u64(expert) * n_tiles + tile_at(args, span, warp)) * across * TILE_BYTES;
        // Rows without an expert become zeros. One stage takes them to the epilogue.
        const int stages = group.expert < EXPERTS ? across : 1;
        _Pragma("unroll 1") for (int k = 0; k < stages; ++k, stage.advance()) {
            Barrier& landed = shared().full[stage.index];
            Extras& extras = shared().extras[stage.index];
            shared().empty[stage.index].wait(stage.parity ^ 1);
            if (lane == 0) {
                if (thread == 0 && k == 0) extras.job = {group.count, span, group.expert < EXPERTS};
                landed.arrive_expecting(TILE_BYTES);
                bulk_copy(shared().w[stage.index][warp], tile + k * TILE_BYTES, TILE_BYTES, landed, cache_policy(STREAMS));
            }
            const bool inside = k * 128 + lane % 8 * 16 < args.inputs;
            const uint4* x = args.x + (inside ? k * 8 + lane % 8 : 0);
            UNROLLED for (int i = 0; i < 8; ++i) {
                const int slot = warp * 32 + 4 * i + lane / 8;
                const u32 own = __shfl_sync(~0u, token, 4 * i + lane / 8);
                if (slot < group.count) cp_async(&shared().x[stage.index][slot][(lane ^ slot) % 8], x + u64(own) * (u32(args.inputs) / 16), inside);
            }
            const bool last = k == stages - 1;
            if (thread < group.count) {
                if (GROUP || last) cp_async(&extras.x_scales[thread], args.x_scales + (GROUP ? u64(k) * args.scale_stride : 0) + token);
                if (last) cp_async(&extras.rows[thread], args.order + place);
            }
            if (!GROUP && last) {
                const int n = tile_at(args, span, warp) * 64 + lane;
                UNROLLED for (int i = 0; i < 64; i += 32)
                    cp_async(&extras.w_scales[warp][lane + i], args.row_scales + u64(expert) * args.outputs + min(n + i, args.outputs - 1));
            }
            asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
        }
    }
    shared().empty[stage.index].wait(stage.parity ^ 1);
    if (thread == 0) shared().extras[stage.index].job = {};
    shared().full[stage.index].arrive(true), shared().full[stage.index].arrive(lane == 0);
    cp_async_wait();
}

// One warpgroup's share of a job of at most ROWS rows. Of every 8 rows a thread holds two, for an output and the one 8 further.
template <int ROWS> struct Consumer {
    const int warpgroup, lane = threadIdx.x % 32, line = threadIdx.x % 128 / 32 * 16;
    Accumulator acc[2][ROWS / 2] = {};

    __device__ explicit Consumer(int warpgroup) : warpgroup(warpgroup) {}

    // A word has two neighbouring columns of both rows, and the next word the columns 8 further.
    DEVICE void separate_rows(const PackedTile& packed, u32 (&codes)[4][4]) {
        UNROLLED for (int i = 0; i < 16; ++i) codes[i / 4][i % 4] = permute(packed.words[i / 2 * 2], packed.words[i / 2 * 2 + 1], i % 2 ? 0x7351 : 0x6240);
        UNROLLED for (int step = 0; step < 4; ++step) pin(codes[step]);
    }

    __device__ float2 x_scales(int stage, int eight) const { return reinterpret_cast<const float2*>(shared().extras[stage].x_scales)[eight * 4 + lane % 4]; }

    __device__ void multiply(int stage) {
        const Descriptor x(shared().x[stage]);
        PackedTile packed;
        u32 codes[2][4][4];
        packed.load(shared().w[stage][2 * warpgroup]);
        fence_async_proxy();  // between cp.async and wgmma
        UNROLLED for (int tile = 0; tile < 2; ++tile) {
            separate_rows(packed, codes[tile]);
            if constexpr (PROMOTE_STEPS == 0) {
                pin(acc[tile]), mma_begin();
                UNROLLED for (int step = 0; step < 4; ++step) mma(acc[tile], codes[tile][step], x.at(32 * step), true);
                mma_commit();
                if (tile == 0) packed.load(shared().w[stage][2 * warpgroup + 1]);
                else mma_wait<0>(), pin(acc[0]), pin(acc[1]);
            } else {
                const float w_scales[2] = {GROUP ? as_float(packed.scales.at[0]) : 1, GROUP ? as_float(packed.scales.at[GROUP && !BLOCK_SCALES]) : 1};
                UNROLLED for (int first = 0; first < 4; first += PROMOTE_STEPS) {
                    Partial partial[ROWS / 2];
                    pin(partial), mma_begin();
                    UNROLLED for (int step = 0; step < PROMOTE_STEPS; ++step) mma(partial, codes[tile][first + step], x.at(32 * (first + step)), step > 0);
                    mma_commit(), mma_wait<0>(), pin(partial);
                    if (tile == 0 && first + PROMOTE_STEPS == 4) packed.load(shared().w[stage][2 * warpgroup + 1]);
                    UNROLLED for (int eight = 0; eight < ROWS / 8; ++eight) {
                        const float2 by = GROUP ? x_scales(stage, eight) : float2{1, 1};
                        UNROLLED for (int i = 0; i < 4; ++i) acc[tile][4 * eight + i] += float(partial[4 * eight + i]) * (w_scales[i / 2] * (i % 2 ? by.y : by.x));
                    }
                    pin(acc[tile]);
                }
            }
        }
    }

    __device__ float result(int stage, int tile, int i) const {
        if constexpr (GROUP > 0) return acc[tile][i];
        const float2 by = x_scales(stage, i / 4);
        return float(acc[tile][i]) * shared().extras[stage].w_scales[2 * warpgroup + tile][line + lane / 4 + i / 2 % 2 * 8] * (i % 2 ? by.y : by.x);
    }

    // The results are transposed where the warpgroup's weights were, in swizzled rows of 64.
    __device__ void store(const Arguments& args, const Job& job, int stage) const {
        constexpr int TILES = GATED ? 1 : 2;
        const auto staged = [&](int slot, int eight) { return reinterpret_cast<uint4*>(shared().w[stage][2 * warpgroup]) + slot * 8 + (eight ^ slot) % 8; };
        u32 pairs[TILES][ROWS / 4];
        UNROLLED for (int i = 0; i < TILES * ROWS / 4; ++i) {
            const int tile = i % TILES, at = i / TILES * 2;
            const auto value = [&](int j) { return GATED ? activate(result(stage, 0, j), result(stage, 1, j)) : result(stage, tile, j); };
            pairs[tile][at / 2] = to_halves<FLOAT16>(value(at), value(at + 1));
        }
        UNROLLED for (int tile = 0; tile < TILES; ++tile) {
            warpgroup_sync(warpgroup);
            UNROLLED for (int first = 0; first < ROWS; first += 16) {
                const u32* four = pairs[tile] + first / 4;
                store_transposed(staged(first + lane / 16 * 8 + lane % 8, line / 8 + lane / 8 % 2), four[0], four[1], four[2], four[3]);
            }
            warpgroup_sync(warpgroup);
            const int columns = columns_of_y(args), n = ((2 * job.span + warpgroup) * TILES + tile) * 64 + lane % 8 * 8;
            UNROLLED for (int first = 0; first < ROWS; first += 16) {
                const int slot = first + threadIdx.x % 128 / 8;
                const uint4 values = *staged(slot, lane % 8);
                u16* to = args.y + u64(u32(shared().extras[stage].rows[slot])) * u32(columns) + n;
                if (slot < job.count && n < columns) *reinterpret_cast<uint4*>(to) = job.has_expert ? values : uint4{};
            }
        }
        fence_async_proxy();  // TMA writes there next
    }

    __device__ void release(Stage& stage) const { shared().empty[stage.index].arrive(true), stage.advance(); }

    __device__ void run(const Arguments& args, const Job& job, Stage& stage) {
        _Pragma("unroll 1") for (int left = job.has_expert ? ceil_div(args.inputs, 128) : 1;;) {
            multiply(stage.index);
            if (--left == 0) break;
            release(stage);
            shared().full[stage.index].wait(stage.parity);
        }
        store(args, job, stage.index);
        release(stage);
    }
};

template <int ROWS> DEVICE void run_narrowest(const Arguments& args, const Job& job, Stage& stage, int warpgroup) {
    if constexpr (ROWS < SLOTS)
        if (job.count > ROWS) return run_narrowest<ROWS + WIDTH_STEP>(args, job, stage, warpgroup);
    Consumer<ROWS>(warpgroup).run(args, job, stage);
}

DEVICE void consume(const Arguments& args, int warpgroup) {
    for (Stage stage;;) {
        shared().full[stage.index].wait(stage.parity);
        const Job& given = shared().extras[stage.index].job;
        // The shuffles tell the compiler that the warp stays together.
        const Job job = {__shfl_sync(~0u, given.count, 0), __shfl_sync(~0u, given.span, 0), __shfl_sync(~0u, given.has_expert, 0)};
        if (job.count == 0) return;
        run_narrowest<WIDTH_STEP>(args, job, stage, warpgroup);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) many_rows_8bit(const __grid_constant__ Arguments args) {
    const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (threadIdx.x == 0) {
        // Each of the producer's threads arrives when its copies have landed, and each of its warps announces a tile.
        UNROLLED for (int i = 0; i < STAGES; ++i) shared().full[i].init(128 + 4), shared().empty[i].init(256);
        fence_barrier_init();
    }
    __syncthreads();
    let_next_kernel_start();
    wait_for_earlier_kernels();
    if (warpgroup == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        produce(args);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(args, warpgroup);
    }
}
