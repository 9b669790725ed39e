// Grouped GEMM: y[r] = x[r / repeats] @ dequantize(w[ids[r]]).T for bfloat16 or float16 x and a stack of experts.
// Bound by reading the experts that have rows.
//
// There is a block for each row and each 64 outputs. Of the rows that name one expert, every eighth does the work of
// itself and the next seven, and the others' blocks end at once. So nothing is sorted, and no count comes to the host.
// The block's WARPGROUPS take the tiles along K in turn, two at a time, and are reduced in float32, in a fixed order.
#include "gemm/sm90/grouped/groups.cuh"
#include "gemm/sm90/dequantize.cuh"

struct Arguments {
    const u8* tiles;
    const float* row_scales;
    const u32* x;  // pairs of values
    const long long* ids;
    u16* y;
    int rows, repeats, inputs, outputs;
};

constexpr int SLOTS = 8;  // the tensor core's columns
constexpr int DEPTH = 2;

// The row for this lane's slot, or -1. `leads` says whether the block has any work.
DEVICE int row_of_slot(const Arguments& args, int own, long long expert, bool& leads) {
    const int lane = threadIdx.x % 32;
    int before = 0, wanted = lane / 4, found = -1;
    for (int first = 0; first < args.rows; first += 32) {
        const u32 same = __ballot_sync(~0u, first + lane < args.rows && args.ids[first + lane] == expert);
        const u32 earlier = own >= first + 32 ? ~0u : own <= first ? 0 : (1u << (own - first)) - 1;
        before += __popc(same & earlier);
        u32 later = same & ~earlier;
        const int count = __popc(later);
        if (wanted >= 0 && wanted < count) {
            for (int i = 0; i < wanted; ++i) later &= later - 1;
            found = first + __ffs(later) - 1;
        }
        wanted -= count;
    }
    leads = before % SLOTS == 0;
    return found;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) few_rows(const Arguments args) {
    __shared__ float partials[WARPGROUPS][SLOTS][64 + 4];
    __shared__ int slots[SLOTS];
    const int n_tiles = ceil_div(args.outputs, 64), across = ceil_div(args.inputs, 128);
    const int own = blockIdx.x / n_tiles, n_tile = blockIdx.x % n_tiles;
    const int lane = threadIdx.x % 32, warpgroup = threadIdx.x / 128, line = threadIdx.x % 128 / 32 * 16 + lane / 4;
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const long long expert = expert_of(args.ids[own]);
    if (expert == EXPERTS) {
        const int n = n_tile * 64 + threadIdx.x;
        if (threadIdx.x < 64 && n < args.outputs) args.y[u64(own) * args.outputs + n] = 0;
        return;
    }
    bool leads;
    const int row = row_of_slot(args, own, expert, leads);
    if (!leads) return;
    if (threadIdx.x < 32 && lane % 4 == 0) slots[lane / 4] = row;

    const u8* tiles = args.tiles + (u64(expert) * n_tiles + n_tile) * across * TILE_BYTES;
    const u32* x = args.x + u64(max(row, 0) / args.repeats) * (args.inputs / 2) + lane % 4;
    u32 row_scales[2];
    UNROLLED for (int half = 0; half < 2; ++half)
        row_scales[half] = as_bits(args.row_scales[expert * args.outputs + min(n_tile * 64 + line + 8 * half, args.outputs - 1)]);
    float acc[4] = {};
    _Pragma("unroll 1") for (int first = warpgroup; first < across; first += WARPGROUPS * DEPTH) {
        PackedTile loaded[DEPTH];
        UNROLLED for (int i = 0; i < DEPTH; ++i)
            if (first + i * WARPGROUPS < across) loaded[i].load(tiles + u64(first + i * WARPGROUPS) * TILE_BYTES);
        UNROLLED for (int i = 0; i < DEPTH; ++i) {
            const int k = first + i * WARPGROUPS;
            if (k >= across) break;
            UNROLLED for (int step = 0; step < 8; ++step) {
                const bool inside = row >= 0 && k * 128 + step * 16 < args.inputs;
                const u32 low = inside ? x[k * 64 + step * 8] : 0, high = inside ? x[k * 64 + step * 8 + 4] : 0;
                u32 values[4];
                dequantize(loaded[i], step, row_scales, values);
                warp_mma<FLOAT16>(acc, values[0], values[1], values[2], values[3], low, high);
            }
        }
    }
    UNROLLED for (int i = 0; i < 4; ++i)
        partials[warpgroup][lane % 4 * 2 + i % 2][line + i / 2 * 8] = acc[i] * accumulator_scale(as_float(row_scales[i / 2]));
    __syncthreads();
    for (int index = threadIdx.x; index < SLOTS * 64; index += THREADS) {
        const int slot = index / 64, n = n_tile * 64 + index % 64;
        float sum = 0;
        UNROLLED for (int each = 0; each < WARPGROUPS; ++each) sum += partials[each][slot][index % 64];
        if (slots[slot] >= 0 && n < args.outputs) args.y[u64(slots[slot]) * args.outputs + n] = to_halves<FLOAT16>(sum, 0);
    }
}
