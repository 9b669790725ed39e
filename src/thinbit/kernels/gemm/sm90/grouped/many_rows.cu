// The GEMM of few_rows.cu, for rows that sort_rows.cu has put in groups. Bound by reading the experts up to about
// 64 rows for each, and by the tensor cores past that.
//
// A block multiplies one group's rows, which it gathers, by 64 weight rows for each of its WARPGROUPS.
// BAND groups take the same weight rows together, so that an expert with several is read from memory once. While the tensor core
// multiplies STEPS fragments, a warp dequantizes the next.
#include "gemm/sm90/grouped/groups.cuh"
#include "gemm/sm90/dequantize.cuh"
#include "gemm/sm90/ptx.cuh"

struct Arguments {
    const u8* tiles;
    const float* row_scales;
    const uint4* x;  // eight values each
    const int* order;
    const Group* groups;
    u16* y;
    int repeats, inputs, outputs;
};

constexpr int WIDTH = 64 * WARPGROUPS;

struct Shared {
    union {
        struct {
            uint4 x[STAGES][2][SLOTS][8];
            uint4 w[STAGES][WARPGROUPS][TILE_BYTES / 16];
        };
        u16 y[SLOTS][WIDTH + 8];
    };
    int rows[SLOTS];
    u32 tokens[SLOTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void store(const Arguments& args, const Shared& shared, int count, int first_output, bool zeros) {
    for (int index = threadIdx.x; index < count * (WIDTH / 8); index += THREADS) {
        const int slot = index / (WIDTH / 8), column = index % (WIDTH / 8) * 8, n = first_output + column;
        u16* to = args.y + u64(shared.rows[slot]) * args.outputs + n;
        const u16* from = &shared.y[slot][column];
        if (args.outputs % 8)
            for (int i = 0; i < min(8, args.outputs - n); ++i) to[i] = zeros ? 0 : from[i];
        else if (n < args.outputs)
            *reinterpret_cast<uint4*>(to) = zeros ? uint4{} : *reinterpret_cast<const uint4*>(from);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) many_rows(const Arguments args) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    const int n_tiles = ceil_div(args.outputs, 64), across = ceil_div(args.inputs, 128), spans = ceil_div(n_tiles, WARPGROUPS);
    const int span = blockIdx.x / BAND % spans, lane = threadIdx.x % 32, warpgroup = threadIdx.x / 128;
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const Group group = args.groups[blockIdx.x / BAND / spans * BAND + blockIdx.x % BAND];
    if (group.count == 0) return;
    const int n_tile = min(span * WARPGROUPS + warpgroup, n_tiles - 1), expert = min(group.expert, EXPERTS - 1);
    const uint4* tiles = reinterpret_cast<const uint4*>(args.tiles + (u64(expert) * n_tiles + n_tile) * across * TILE_BYTES);
    if (threadIdx.x < group.count) {
        const int row = shared.rows[threadIdx.x] = args.order[group.start + threadIdx.x];
        shared.tokens[threadIdx.x] = row / args.repeats;
    }
    __syncthreads();
    if (group.expert == EXPERTS) return store(args, shared, group.count, span * WIDTH, true);

    // An empty slot keeps what it holds: that reaches only its own accumulators, which are not stored.
    const auto fetch = [&](int k, int stage) {
        if (k < across) {
            UNROLLED for (int first = 0; first < TILE_BYTES / 16; first += 128)
                if (const int piece = first + threadIdx.x % 128; piece < TILE_BYTES / 16)
                    cp_async(&shared.w[stage][warpgroup][piece], tiles + k * (TILE_BYTES / 16) + piece);
            const int piece = threadIdx.x % 16;
            const bool inside = k * 128 + piece * 8 < args.inputs;
            const uint4* x = args.x + (inside ? k * 16 + piece : 0);
            UNROLLED for (int first = 0; first < SLOTS; first += THREADS / 16)
                if (const int slot = first + threadIdx.x / 16; slot < group.count)
                    cp_async(&shared.x[stage][piece / 8][slot][(piece ^ slot) % 8], x + u64(shared.tokens[slot]) * (args.inputs / 8), inside);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    UNROLLED for (int k = 0; k < STAGES - 1; ++k) fetch(k, k);
    const int line = threadIdx.x % 128 / 32 * 16;
    u32 row_scales[2];
    UNROLLED for (int half = 0; half < 2; ++half)
        row_scales[half] = as_bits(args.row_scales[u64(expert) * args.outputs + min(n_tile * 64 + line + lane / 4 + 8 * half, args.outputs - 1)]);
    float acc[SLOTS / 2] = {};
    pin(acc);
    _Pragma("unroll 1") for (int k = 0, stage = 0, free = STAGES - 1; k < across; ++k, free = stage, stage = (stage + 1) % STAGES) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        fence_async_proxy();
        __syncthreads();
        PackedTile packed;
        packed.load(reinterpret_cast<const u8*>(shared.w[stage][warpgroup]));
        const Descriptor x(shared.x[stage]);
        UNROLLED for (int first = 0; first < 8; first += STEPS) {
            u32 values[STEPS][4];
            UNROLLED for (int i = 0; i < STEPS; ++i) {
                dequantize(packed, first + i, row_scales, values[i]);
                pin(values[i]);
            }
            mma_begin();
            UNROLLED for (int i = 0; i < STEPS; ++i) mma(acc, values[i], x.at((first + i) / 4 * SLOTS * 128 + (first + i) % 4 * 32), true);
            mma_commit();
            if (first == 0) fetch(k + STAGES - 1, free);
            mma_wait<1>();
        }
        mma_wait<0>();
    }
    pin(acc);
    __syncthreads();
    const float scales[2] = {accumulator_scale(as_float(row_scales[0])), accumulator_scale(as_float(row_scales[1]))};
    UNROLLED for (int first = 0; first < SLOTS; first += 16) {
        const auto pair = [&](int i) { return to_halves<FLOAT16>(acc[first / 2 + 2 * i] * scales[i % 2], acc[first / 2 + 2 * i + 1] * scales[i % 2]); };
        store_transposed(&shared.y[first + lane / 16 * 8 + lane % 8][warpgroup * 64 + line + lane / 8 % 2 * 8], pair(0), pair(1), pair(2), pair(3));
    }
    __syncthreads();
    store(args, shared, group.count, span * WIDTH, false);
}
