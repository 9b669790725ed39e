// softmax(q @ k.T * factor + bias) @ v, with no causal mask, for heads of any multiple of 8 up to 128. Bound by the
// tensor cores and, almost equally, by the exponentials.
//
// Blocks are persistent. One warp copies tiles of KEYS keys and values into a ring, and each of GROUPS warpgroups
// takes 64 queries, so that one group's exponentials run beside another's products. With OVERLAP a group also
// computes its next scores while it weighs the values.
//
// A 16-bit tile is boxes of BOX swizzled bytes a row, and the copy engine pads the head with zeros. With EIGHT_BIT the
// tiles come ready from pack_heads.cu, and the weights are rounded to fp8.
#include "denoising/tokens.cuh"
#include "hopper/ptx.cuh"

struct Arguments {
    TensorMap maps[3];
    const u8* packed[3];
    const float* query_scales;
    const float2* tile_scales;
    const float* bias;  // [batch, bias_stride], in powers of two
    const int* ends;    // for each batch, how many keys have any weight
    u32* out;
    int batch, heads, queries, keys, bias_stride;
    float factor;  // with log2(e)
};

constexpr int STEPS = ceil_div(HEAD * (EIGHT_BIT ? 1 : 2), 32), BOXES = ceil_div(STEPS * 32, BOX);
constexpr int ROW_BYTES = EIGHT_BIT ? STEPS * 32 : BOXES * BOX;
constexpr int Q_BYTES = 64 * ROW_BYTES, K_BYTES = KEYS * ROW_BYTES, V_BYTES = EIGHT_BIT ? KEYS * HEAD : K_BYTES;
constexpr int WEIGHT_STEPS = KEYS / (EIGHT_BIT ? 32 : 16);
constexpr float HEADROOM = 8;  // weights go up to 2 to this

struct Shared {
    u8 q[GROUPS][Q_BYTES], k[STAGES][K_BYTES], v[STAGES][V_BYTES];
    Barrier q_full[GROUPS], q_empty[GROUPS], full[2][STAGES], empty[2][STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);
DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

struct Place {
    int stage = 0;
    u32 parity = 0;

    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Neighbouring jobs share a head, and so its keys in L2.
struct Job {
    int first, head, batch, keys;

    __device__ Job(const Arguments& args, u32 index) {
        const u32 down = ceil_div(args.queries, 64 * GROUPS);
        first = index % down * 64 * GROUPS, head = index / down % args.heads, batch = index / down / args.heads;
        keys = BIASED ? args.ends[batch] : args.keys;
    }
    __device__ u32 first_tile(const Arguments& args) const { return (batch * args.heads + head) * ceil_div(args.keys, 128); }
    // Of 64 packed queries. Past the end the last repeats, and is never stored.
    __device__ u32 query_tile(const Arguments& args, int group) const {
        return first_tile(args) * 2 + min(first / 64 + group, (args.queries - 1) / 64);
    }
    DEVICE int count(const Arguments& args) { return args.batch * args.heads * ceil_div(args.queries, 64 * GROUPS); }
};

DEVICE void copy_head(u8* to, const Arguments& args, int part, const Job& job, int token, int rows, Barrier& landed) {
    const bool fill = FILL || part == 0;
    UNROLLED for (int box = 0; box < BOXES; ++box)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];" ::
                         "r"(shared_address(to + box * rows * BOX)), "l"(&args.maps[part]), "r"(box * BOX / 2 + (fill ? 0 : job.head * HEAD)), "r"(fill ? job.head : 0),
                     "r"(token), "r"(job.batch), "r"(shared_address(&landed)) : "memory");
}

DEVICE void copy_tiles(const Arguments& args) {
    Place ring;
    u32 parity = 0;
    for (int index = blockIdx.x; index < Job::count(args); index += gridDim.x, parity ^= 1) {
        const Job job(args, index);
        for (int key = 0; key < job.keys; key += KEYS, ring.advance()) {
            UNROLLED for (int side = 0; side < 2; ++side) {
                u8* to = side ? shared().v[ring.stage] : shared().k[ring.stage];
                const int bytes = side ? V_BYTES : K_BYTES;
                Barrier& landed = shared().full[side][ring.stage];
                shared().empty[side][ring.stage].wait(ring.parity ^ 1);
                landed.arrive_expecting(bytes);
                if constexpr (EIGHT_BIT) copy_bytes(to, args.packed[1 + side] + u64(job.first_tile(args) + key / KEYS) * bytes, bytes, landed, cache_policy(false));
                else copy_head(to, args, 1 + side, job, key, KEYS, landed);
            }
            _Pragma("unroll 1") for (int group = 0; key == 0 && group < GROUPS; ++group) {
                Barrier& landed = shared().q_full[group];
                shared().q_empty[group].wait(parity ^ 1);
                landed.arrive_expecting(Q_BYTES);
                if constexpr (EIGHT_BIT) copy_bytes(shared().q[group], args.packed[0] + u64(job.query_tile(args, group)) * Q_BYTES, Q_BYTES, landed, cache_policy(false));
                else copy_head(shared().q[group], args, 0, job, job.first + group * 64, 64, landed);
            }
        }
    }
}

// How `mma` finds a tile of ROWS rows. `across` is for the 16-bit values, whose rows are the summed dimension.
template <int ROWS> struct Tile {
    static constexpr u64 SWIZZLE = EIGHT_BIT ? 0 : BOX == 128 ? 1 : BOX == 64 ? 2 : 3;
    static constexpr u64 HIGH = SWIZZLE << 62 | u64(EIGHT_BIT ? 128 / 16 : 8 * BOX / 16) << 32;
    u32 low;

    __device__ explicit Tile(const void* tile) : low((shared_address(tile) & 0x3FFFF) >> 4 | (EIGHT_BIT ? ROWS : ROWS * BOX / 16) << 16) {}
    __device__ u64 along(int step) const { return HIGH | low + (EIGHT_BIT ? step * 2 * ROWS : (step * 32 / BOX * ROWS * BOX + step * 32 % BOX) / 16); }
    __device__ u64 across(int step) const { return HIGH | low + step * BOX; }
};

DEVICE float two_to(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// One warpgroup's share of a job. Of every 8 columns a thread holds two, in a row and in the row 8 below.
struct Queries {
    using Score = Choice<EIGHT_BIT, int, float>::Type;
    const int group, lane;
    Place keys, values;
    Score scores[KEYS / 2];
    float exponentials[KEYS / 2], sums[HEAD / 2], peaks[2], totals[2], factors[2], shrink[2], value_scale;
    u32 weights[WEIGHT_STEPS][4];
    bool grew;

    __device__ Queries(int group) : group(group), lane(threadIdx.x % 32) {}

    __device__ void wait_for_keys() const { shared().full[0][keys.stage].wait(keys.parity); }

    __device__ void start_scores() {
        const Tile<64> q(shared().q[group]);
        const Tile<KEYS> k(shared().k[keys.stage]);
        mma_begin();
        UNROLLED for (int step = 0; step < STEPS; ++step) mma(scores, q.along(step), k.along(step), 0, step > 0);
        mma_commit();
    }

    template <int PENDING> __device__ void finish_scores() {
        mma_wait<PENDING>();
        pin(scores);
    }

    __device__ void release_keys(bool last) {
        shared().empty[0][keys.stage].arrive(lane == 0);
        if (last) shared().q_empty[group].arrive(lane == 0);
        keys.advance();
    }

    __device__ void start_sums() {
        shared().full[1][values.stage].wait(values.parity);
        const Tile<EIGHT_BIT ? HEAD : KEYS> v(shared().v[values.stage]);
        pin(sums);
        UNROLLED for (int step = 0; step < WEIGHT_STEPS; ++step) pin(weights[step]);
        mma_begin();
        UNROLLED for (int step = 0; step < WEIGHT_STEPS; ++step) mma(sums, weights[step], EIGHT_BIT ? v.along(step) : v.across(step), true);
        mma_commit();
    }

    __device__ void finish_sums() {
        mma_wait<0>();
        pin(sums);
        shared().empty[1][values.stage].arrive(lane == 0);
        values.advance();
    }

    __device__ void exponentiate(const Arguments& args, const Job& job, int key, float2 scales, bool last) {
        float by[2];
        UNROLLED for (int row = 0; row < 2; ++row) by[row] = BIASED ? 1.0f : EIGHT_BIT ? factors[row] * scales.x : args.factor;
        UNROLLED for (int i = 0; i < KEYS / 2; ++i) exponentials[i] = scores[i];
        if constexpr (BIASED) {
            const float* bias = args.bias + job.batch * args.bias_stride + key + lane % 4 * 2;
            UNROLLED for (int j = 0; j < KEYS / 8; ++j) {
                const float2 pair = *reinterpret_cast<const float2*>(bias + 8 * j);
                UNROLLED for (int i = 0; i < 4; ++i) exponentials[4 * j + i] = fmaf(exponentials[4 * j + i], args.factor, i % 2 ? pair.y : pair.x);
            }
        } else if (last) {
            const int left = job.keys - key - lane % 4 * 2;
            UNROLLED for (int i = 0; i < KEYS / 2; ++i)
                if (i / 4 * 8 + i % 2 >= left) exponentials[i] = as_float(0xFF800000);  // -inf
        }
        float own[4];
        if (EIGHT_BIT && !last) {  // integers have a maximum of three
            int most[4];
            UNROLLED for (int i = 0; i < KEYS / 2; ++i) most[i % 4] = i < 4 ? int(scores[i]) : max(most[i % 4], int(scores[i]));
            UNROLLED for (int i = 0; i < 4; ++i) own[i] = most[i];
        } else {
            UNROLLED for (int i = 0; i < KEYS / 2; ++i) own[i % 4] = i < 4 ? exponentials[i] : fmaxf(own[i % 4], exponentials[i]);
        }
        UNROLLED for (int row = 0; row < 2; ++row) own[row] = fmaxf(own[2 * row], own[2 * row + 1]) * by[row];
        // 16-bit weights have range to spare, so the peak that they are relative to may lag behind the true one.
        grew = EIGHT_BIT || __any_sync(~0u, own[0] > peaks[0] + HEADROOM || own[1] > peaks[1] + HEADROOM);
        if (grew) {
            UNROLLED for (int row = 0; row < 2; ++row) {
                UNROLLED for (int step = 1; step < 4; step *= 2) own[row] = fmaxf(own[row], __shfl_xor_sync(~0u, own[row], step));
                const float peak = fmaxf(peaks[row], own[row] - (EIGHT_BIT ? HEADROOM : 0));
                shrink[row] = two_to(peaks[row] - peak), peaks[row] = peak;
                totals[row] *= shrink[row];
                if constexpr (EIGHT_BIT) shrink[row] *= __fdividef(value_scale, scales.y);  // the sums are in this tile's unit
            }
            value_scale = scales.y;
            if constexpr (!OVERLAP) rescale();
        }
        UNROLLED for (int i = 0; i < KEYS / 2; ++i) {
            exponentials[i] = two_to(fmaf(exponentials[i], by[i / 2 % 2], -peaks[i / 2 % 2]));
            totals[i / 2 % 2] += exponentials[i];
        }
    }

    // Without a look at the tile's own peak. False for the whole warpgroup, and nothing kept, if any weight got too large.
    __device__ bool exponentiate_unchecked(const Arguments& args) {
        float own[2] = {totals[0], totals[1]};
        UNROLLED for (int i = 0; i < KEYS / 2; ++i) {
            exponentials[i] = two_to(fmaf(scores[i], args.factor, -peaks[i / 2 % 2]));
            own[i / 2 % 2] += exponentials[i];
        }
        u32 fits = own[0] + own[1] - totals[0] - totals[1] < (FLOAT16 ? 6e4f : 1e9f);
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; bar.red.and.pred p, %1, 128, p; selp.u32 %0, 1, 0, p; }" : "+r"(fits) : "r"(8 + group));
        if (fits) totals[0] = own[0], totals[1] = own[1];
        return fits;
    }

    __device__ void rescale() {
        UNROLLED for (int i = 0; i < HEAD / 2; ++i) sums[i] *= shrink[i / 2 % 2];
    }

    __device__ void round_weights() {
        UNROLLED for (int i = 0; i < 4 * WEIGHT_STEPS; ++i) {
            const float* from = exponentials + (EIGHT_BIT ? i / 2 * 8 + i % 2 * 2 : 2 * i);
            if constexpr (EIGHT_BIT) weights[i / 4][i % 4] = to_fp8_pair<4>(from[0], from[1]) | to_fp8_pair<4>(from[4], from[5]) << 16;
            else weights[i / 4][i % 4] = narrow_pair<FLOAT16>(from[0], from[1]);
        }
    }

    // The groups hand the tensor cores round.
    __device__ void take_turn() const {
        if constexpr (TURNS) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
    }
    __device__ void pass_turn() const {
        if constexpr (TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(group + 1 == GROUPS ? 1 : group + 2) : "memory");
    }

    __device__ void run(const Arguments& args, const Job& job, u32 parity) {
        const int row = threadIdx.x % 128 / 32 * 16 + lane / 4;
        const auto scales_at = [&](int key) { return EIGHT_BIT ? args.tile_scales[job.first_tile(args) + key / KEYS] : float2{1, 1}; };
        UNROLLED for (int i = 0; i < HEAD / 2; ++i) sums[i] = 0;
        UNROLLED for (int i = 0; i < 2; ++i) {
            peaks[i] = -1e30f, totals[i] = 0, value_scale = 1;
            if constexpr (EIGHT_BIT) factors[i] = args.factor * args.query_scales[u64(job.query_tile(args, group)) * 64 + row + 8 * i];
        }
        shared().q_full[group].wait(parity);
        // The last tile has code of its own, or the compiler would apply its mask to every tile.
        const auto step = [&](int key, bool first, bool last) {
            const float2 scales = scales_at(key);
            const bool overlaps = OVERLAP && !first;
            if (!overlaps) wait_for_keys();
            take_turn(), start_scores();
            if (overlaps) start_sums(), pass_turn(), finish_scores<1>();
            else pass_turn(), finish_scores<0>();
            if (GUESS && !first && !last) {
                const bool fits = exponentiate_unchecked(args);
                if (overlaps) finish_sums();
                if (!fits) {
                    start_scores(), finish_scores<0>(), exponentiate(args, job, key, scales, false);
                    if (overlaps && grew) rescale();
                }
                release_keys(false);
                if (OVERLAP) wait_for_keys();
            } else {
                release_keys(last), exponentiate(args, job, key, scales, last);
                if (OVERLAP && !last) pin(exponentials), wait_for_keys();  // its loop keeps the next wait below the exponentials
                if (overlaps) finish_sums();
                if (overlaps && grew) rescale();
            }
            round_weights();
            if (!OVERLAP) start_sums(), finish_sums();
        };
        if ((OVERLAP || GUESS) && job.keys <= KEYS) {
            step(0, true, true);
        } else {
            int key = 0;
            if constexpr (OVERLAP || GUESS) step(0, true, false), key = KEYS;
            _Pragma("unroll 1") for (; key + KEYS < job.keys; key += KEYS) step(key, false, false);
            step(key, false, true);
        }
        if constexpr (OVERLAP) start_sums(), finish_sums();
        UNROLLED for (int i = 0; i < 4; ++i) totals[i % 2] += __shfl_xor_sync(~0u, totals[i % 2], 1 + i / 2);
        UNROLLED for (int i = 0; i < 2; ++i) {
            const float by = __fdividef(value_scale, totals[i]);
            const int query = job.first + group * 64 + row + 8 * i;
            u32* to = args.out + ((u64(job.batch) * args.queries + query) * args.heads + job.head) * (HEAD / 2) + lane % 4;
            if (query >= args.queries) continue;
            UNROLLED for (int j = 0; j < HEAD / 8; ++j) to[4 * j] = narrow_pair<FLOAT16>(sums[4 * j + 2 * i] * by, sums[4 * j + 2 * i + 1] * by);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Arguments args) {
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (threadIdx.x == 0) {
        UNROLLED for (int i = 0; i < GROUPS; ++i) shared().q_full[i].init(1), shared().q_empty[i].init(4);
        UNROLLED for (int i = 0; i < 2 * STAGES; ++i) shared().full[i % 2][i / 2].init(1), shared().empty[i % 2][i / 2].init(4 * GROUPS);
        publish_barriers();
    }
    __syncthreads();
    wait_for_earlier_kernels();
    if (group == GROUPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 40 : 32));
        if (threadIdx.x / 32 == 4 * GROUPS && elected()) copy_tiles(args);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 232 : GROUPS == 3 ? 160 : 112));
        Queries queries(group);
        if (group == GROUPS - 1) queries.pass_turn();
        u32 parity = 0;
        for (int index = blockIdx.x; index < Job::count(args); index += gridDim.x, parity ^= 1) queries.run(args, Job(args, index), parity);
    }
}
