// softmax(q @ k.T * factor) @ v, with no causal mask, for heads of any multiple of 8 up to 128. Bound by the tensor
// cores and, almost equally, by the exponentials.
//
// Blocks are persistent. One warp copies tiles of KEYS keys and values into a multi-stage pipeline, and each of GROUPS
// consumer warpgroups takes 64 queries, so that one group's exponentials run beside another's MMAs. With OVERLAP a group also
// computes its next scores while it weighs the values.
//
// A 16-bit tile is boxes of 64 swizzled columns, and TMA pads the head with zeros. With EIGHT_BIT the
// queries and keys are int8 from quantize_qk.cu. With CODES the result is fp8: no mean of values passes their bound.
#include "attention/diffusion_store.cuh"
#include "gemm/sm90/stage.cuh"

struct Arguments {
    TensorMap maps[3];
    const u8* packed[2];
    const float *query_scales, *key_scales;
    const int* key_counts;  // if given, each batch attends to only this many of its keys
    void* out;
    BoundedScale bounded;
    int batch, heads, queries, keys;
    int out_stride;  // with CODES
    float factor;    // with log2(e)
};

constexpr int STEPS = ceil_div(HEAD, EIGHT_BIT ? 32 : 16), BOXES = ceil_div(HEAD, 64);
constexpr int ROW_BYTES = EIGHT_BIT ? STEPS * 32 : BOXES * 128;  // of a query or a key
constexpr float LARGEST_WEIGHT = FLOAT16 ? 6e4f : 1e9f;

struct Shared {
    u8 v[STAGES][KEYS * BOXES * 128], k[STAGES][KEYS * ROW_BYTES], q[GROUPS][64 * ROW_BYTES];
    Barrier q_full[GROUPS], q_empty[GROUPS], full[2][STAGES], empty[2][STAGES];  // of the keys, and of the values
};
static_assert(sizeof(Shared) == SHARED_BYTES);
DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

// Neighbouring jobs share a head, and so its keys in L2.
struct Job {
    int first, head, batch, keys;

    __device__ Job(const Arguments& args, u32 index) {
        const u32 down = ceil_div(args.queries, 64 * GROUPS);
        first = index % down * 64 * GROUPS, head = index / down % args.heads, batch = index / down / args.heads;
        keys = args.key_counts ? args.key_counts[batch] : args.keys;
    }
    __device__ u64 first_packed_tile(const Arguments& args) const { return u64(batch * args.heads + head) * ceil_div(args.keys, KEYS); }
    DEVICE int count(const Arguments& args) { return args.batch * args.heads * ceil_div(args.queries, 64 * GROUPS); }
};

// PART is 0 for queries, 1 for keys and 2 for values.
template <int PART, int BYTES> DEVICE void copy_tile(u8 (&to)[BYTES], const Arguments& args, const Job& job, int token, Barrier& landed) {
    landed.arrive_expecting(BYTES);
    if constexpr (EIGHT_BIT && PART < 2) {
        bulk_copy(to, args.packed[PART] + (job.first_packed_tile(args) * KEYS + token) * ROW_BYTES, BYTES, landed, cache_policy(false));
    } else {
        UNROLLED for (int box = 0; box < BOXES; ++box)
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];" ::
                             "r"(shared_address(to + box * BYTES / BOXES)), "l"(&args.maps[PART]), "r"(box * 64), "r"(job.head), "r"(token),
                         "r"(job.batch), "r"(shared_address(&landed)) : "memory");
    }
}

DEVICE void copy_tiles(const Arguments& args) {
    Stage next;
    u32 parity = 0;
    for (int index = blockIdx.x; index < Job::count(args); index += gridDim.x, parity ^= 1) {
        const Job job(args, index);
        for (int key = 0; key < job.keys; key += KEYS, next.advance()) {
            shared().empty[0][next.index].wait(next.parity ^ 1);
            copy_tile<1>(shared().k[next.index], args, job, key, shared().full[0][next.index]);
            shared().empty[1][next.index].wait(next.parity ^ 1);
            copy_tile<2>(shared().v[next.index], args, job, key, shared().full[1][next.index]);
            _Pragma("unroll 1") for (int group = 0; key == 0 && group < GROUPS; ++group) {
                shared().q_empty[group].wait(parity ^ 1);
                copy_tile<0>(shared().q[group], args, job, job.first + group * 64, shared().q_full[group]);
            }
        }
    }
}

// How `mma` finds each step of a tile of ROWS rows: `along` them, or `across` them for the values.
template <int ROWS, bool PACKED> struct Tile {
    static constexpr u64 HIGH = PACKED ? u64(8 * ROW_BYTES / 16) << 32 : u64(1 << 30 | 1024 / 16) << 32;
    u32 low;

    __device__ explicit Tile(const void* tile) : low((shared_address(tile) & 0x3FFFF) >> 4 | (PACKED ? 128 : ROWS * 128) / 16 << 16) {}
    __device__ u64 along(int step) const { return HIGH | low + (PACKED ? step * 256 : step / 4 * ROWS * 128 + step % 4 * 32) / 16; }
    __device__ u64 across(int step) const { return HIGH | low + step * 128; }
};

// One warpgroup's share of a job. Of every 8 columns a thread holds two, in a row and in the row 8 below.
//
// The online softmax subtracts `row_max`, which only has to be near enough to the true maximum that nothing overflows.
// So most tiles look for no new maximum, and one whose weights turn out too large is computed again.
struct Queries {
    const int group, lane;
    Stage keys, values;
    Choice<EIGHT_BIT, int, float>::Type scores[KEYS / 2];
    float exponentials[KEYS / 2], acc[HEAD / 2], row_max[2], row_sum[2], factors[2];
    u32 weights[KEYS / 16][4];

    __device__ Queries(int group) : group(group), lane(threadIdx.x % 32) {}

    // Two groups take turns to start their MMAs. Or they can fall into step, and leave the tensor cores idle together.
    __device__ void wait_for_turn(bool due) const {
        if (GROUPS == 2 && due) asm volatile("bar.sync %0, 256;" ::"r"(3 + group) : "memory");
    }
    __device__ void pass_turn(bool due) const {
        if (GROUPS == 2 && due) asm volatile("bar.arrive %0, 256;" ::"r"(4 - group) : "memory");
    }

    __device__ void wait_for_keys() const { shared().full[0][keys.index].wait(keys.parity); }

    __device__ void start_scores() {
        const Tile<64, EIGHT_BIT> q(shared().q[group]);
        const Tile<KEYS, EIGHT_BIT> k(shared().k[keys.index]);
        mma_begin();
        UNROLLED for (int step = 0; step < STEPS; ++step) mma(scores, q.along(step), k.along(step), 0, step > 0);
        mma_commit();
    }

    template <int PENDING> __device__ void finish_scores() { mma_wait<PENDING>(), pin(scores); }

    __device__ void release_keys(bool last) {
        shared().empty[0][keys.index].arrive(lane == 0);
        if (last) shared().q_empty[group].arrive(lane == 0);
        keys.advance();
    }

    __device__ void start_pv() {
        shared().full[1][values.index].wait(values.parity);
        const Tile<KEYS, false> v(shared().v[values.index]);
        pin(acc);
        UNROLLED for (int step = 0; step < KEYS / 16; ++step) pin(weights[step]);
        mma_begin();
        UNROLLED for (int step = 0; step < KEYS / 16; ++step) mma(acc, weights[step], v.across(step), true);
        mma_commit();
    }

    __device__ void finish_pv() {
        mma_wait<0>(), pin(acc);
        shared().empty[1][values.index].arrive(lane == 0);
        values.advance();
    }

    // Only the first `count` keys exist.
    __device__ void softmax_with_new_max(const float (&by)[2], int count, bool first) {
        float own[4], rescale[2];
        UNROLLED for (int i = 0; i < KEYS / 2; ++i) {
            exponentials[i] = count == KEYS || i / 4 * 8 + i % 2 < count - lane % 4 * 2 ? float(scores[i]) : as_float(0xFF800000);  // -inf
            own[i % 4] = i < 4 ? exponentials[i] : fmaxf(own[i % 4], exponentials[i]);
        }
        UNROLLED for (int row = 0; row < 2; ++row) {
            float new_max = fmaxf(fmaxf(own[2 * row], own[2 * row + 1]) * by[row], row_max[row]);
            UNROLLED for (int step = 1; step < 4; step *= 2) new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, step));
            rescale[row] = exp2_approx(row_max[row] - new_max), row_max[row] = new_max, row_sum[row] *= rescale[row];
        }
        UNROLLED for (int i = 0; i < (first ? 0 : HEAD / 2); ++i) acc[i] *= rescale[i / 2 % 2];
        UNROLLED for (int i = 0; i < KEYS / 2; ++i)
            row_sum[i / 2 % 2] += exponentials[i] = exp2_approx(fmaf(exponentials[i], by[i / 2 % 2], -row_max[i / 2 % 2]));
    }

    // False for the whole warpgroup, with nothing kept, if any weight is too large.
    __device__ bool softmax_with_old_max(const float (&by)[2]) {
        float own[2] = {row_sum[0], row_sum[1]};
        UNROLLED for (int i = 0; i < KEYS / 2; ++i)
            own[i / 2 % 2] += exponentials[i] = exp2_approx(fmaf(scores[i], by[i / 2 % 2], -row_max[i / 2 % 2]));
        u32 fits = (own[0] - row_sum[0]) + (own[1] - row_sum[1]) < LARGEST_WEIGHT;
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; bar.red.and.pred p, %1, 128, p; selp.u32 %0, 1, 0, p; }" : "+r"(fits) : "r"(1 + group));
        fits = __all_sync(~0u, fits);  // tells the compiler that the warp stays together
        if (fits) row_sum[0] = own[0], row_sum[1] = own[1];
        return fits;
    }

    __device__ void take_tile(const Arguments& args, const Job& job, int key, bool first, bool last) {
        const float scale = EIGHT_BIT ? args.key_scales[job.first_packed_tile(args) + key / KEYS] : 1.0f;
        const bool overlaps = OVERLAP && !first, middle = !first && !last;
        wait_for_keys(), wait_for_turn(middle), start_scores();
        if (overlaps) start_pv();
        pass_turn(middle);
        if (overlaps) finish_scores<1>();
        else finish_scores<0>();
        const float by[2] = {factors[0] * scale, factors[1] * scale};
        if (!middle) {
            release_keys(last);
            if (overlaps) finish_pv();
            softmax_with_new_max(by, last ? job.keys - key : KEYS, first);
        } else {
            const bool fits = softmax_with_old_max(by);
            if (overlaps) finish_pv();
            if (!fits) start_scores(), finish_scores<0>(), softmax_with_new_max(by, KEYS, false);
            release_keys(false);
        }
        UNROLLED for (int i = 0; i < KEYS / 4; ++i) weights[i / 4][i % 4] = to_halves<FLOAT16>(exponentials[2 * i], exponentials[2 * i + 1]);
        if (!OVERLAP || last) start_pv(), finish_pv();
    }

    __device__ void run(const Arguments& args, const Job& job, u32 parity) {
        const int query = job.first + group * 64 + threadIdx.x % 128 / 32 * 16 + lane / 4;
        UNROLLED for (int i = 0; i < HEAD / 2; ++i) acc[i] = 0;
        UNROLLED for (int row = 0; row < 2; ++row) {
            row_max[row] = -1e30f, row_sum[row] = 0, factors[row] = args.factor;
            if constexpr (EIGHT_BIT) factors[row] *= args.query_scales[job.first_packed_tile(args) * KEYS + min(query + 8 * row, args.queries - 1)];
        }
        shared().q_full[group].wait(parity);
        // The last tile has code of its own, or the compiler would apply its mask to every tile.
        if (job.keys <= KEYS) {
            take_tile(args, job, 0, true, true);
        } else {
            int key = KEYS;
            take_tile(args, job, 0, true, false);
            _Pragma("unroll 1") for (; key + KEYS < job.keys; key += KEYS) take_tile(args, job, key, false, false);
            take_tile(args, job, key, false, true);
        }
        UNROLLED for (int i = 0; i < 4; ++i) row_sum[i % 2] += __shfl_xor_sync(~0u, row_sum[i % 2], 1 + i / 2);
        if constexpr (CODES) store_codes(args, job, query, lane, acc, row_sum);
        else store_floats(args, job, query, lane, acc, row_sum);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) diffusion_attention(const __grid_constant__ Arguments args) {
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (threadIdx.x == 0) {
        UNROLLED for (int i = 0; i < GROUPS; ++i) shared().q_full[i].init(1), shared().q_empty[i].init(4);
        UNROLLED for (int i = 0; i < 2 * STAGES; ++i) shared().full[i % 2][i / 2].init(1), shared().empty[i % 2][i / 2].init(4 * GROUPS);
        fence_barrier_init();
        UNROLLED for (int part = EIGHT_BIT ? 2 : 0; part < 3; ++part) prefetch(args.maps[part]);
    }
    __syncthreads();
    wait_for_earlier_kernels();
    if (group == GROUPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 40 : 32));
        if (threadIdx.x / 32 == 4 * GROUPS && elected()) copy_tiles(args);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 232 : GROUPS == 3 ? 160 : 112));
        Queries queries(group);
        queries.pass_turn(group == 1);
        u32 parity = 0;
        for (int index = blockIdx.x; index < Job::count(args); index += gridDim.x, parity ^= 1) queries.run(args, Job(args, index), parity);
        queries.wait_for_turn(group == 0);
    }
}
