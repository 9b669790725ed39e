// Each row's next token, by the rules of llm/sampling.py. PARTS blocks find a row's largest logit. The last to finish
// samples, and is bound by its passes over the row.
//
// Nothing is sorted. A logit has 16 bits, so two histograms find where top-k or top-p cuts. Probabilities are summed
// as integers, in units of 2^-31, so the order of the additions changes nothing.

struct Settings {
    u64 key;  // of its random numbers
    int* sequence;  // if not null, it gets the token at its position
    float temperature;  // 0 is greedy
    float top_p, min_p;
    u32 top_k;  // 0 keeps every token
};

struct Arguments {
    const Vector<u32, 4>* logits;  // rows are padded to a multiple of 8 with -inf
    const Settings* settings;  // for each row
    long long* tokens;
    int* positions;
    int* history;  // [position % HISTORY][row], with -1 for logits that are not finite
    u64* largest;  // [row][PARTS]
    u32* finished;  // for each row; zero between launches
    u64 vectors;  // in a row
};

static_assert(THREADS == 1024);
__shared__ u32 bins[1024];
__shared__ u64 of_warps[32];

// 0 for the largest 16-bit float, and 65535 for the smallest.
DEVICE u32 rank_of(u32 bits) { return bits & 0x8000 ? bits : bits ^ 0x7FFF; }
DEVICE float logit_of(u32 rank) { return to_float<FLOAT16>(rank_of(rank), 0); }

DEVICE int own_row() { return blockIdx.x / PARTS; }

// Calls visit(token, rank) for the logits of one of COUNT threads.
template <int COUNT = THREADS, class Visit> DEVICE void for_logits(const Arguments& args, int thread, Visit visit) {
    constexpr int DEPTH = 4;
    const int vectors = args.vectors;
    for (int first = thread; first < vectors; first += DEPTH * COUNT) {
        Vector<u32, 4> loaded[DEPTH];
        UNROLLED for (int i = 0; i < DEPTH; ++i) loaded[i] = args.logits[u64(own_row()) * vectors + min(first + i * COUNT, vectors - 1)];
        UNROLLED for (int i = 0; i < DEPTH; ++i) {
            if (first + i * COUNT >= vectors) break;
            UNROLLED for (int j = 0; j < 8; ++j) visit((first + i * COUNT) * 8 + j, rank_of(loaded[i].at[j / 2] >> j % 2 * 16 & 0xFFFF));
        }
    }
}

template <class Combine> DEVICE u64 across_block(u64 value, Combine combine) {
    const auto across_warp = [&](u64 own) {
        UNROLLED for (int step = 1; step < 32; step *= 2) own = combine(own, __shfl_xor_sync(~0u, own, step));
        return own;
    };
    value = across_warp(value);
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return across_warp(of_warps[threadIdx.x % 32]);
}

// The lane at which the running sum of `own` reaches `target`. What the lanes before it hold is taken off that.
DEVICE int crossing_lane(u32 own, u32& target) {
    u32 sum = own;
    UNROLLED for (int step = 1; step < 32; step *= 2) {
        const u32 before = __shfl_up_sync(~0u, sum, step);
        if (threadIdx.x % 32 >= step) sum += before;
    }
    const int lane = min(__popc(__ballot_sync(~0u, sum < target)), 31);
    target -= __shfl_sync(~0u, sum - own, lane);
    return lane;
}

// The same for the bins. A `target` of 0 becomes that `share` of their total.
DEVICE int crossing_bin(u32& target, float share) {
    __syncthreads();
    const u32 of_warp = __reduce_add_sync(~0u, bins[threadIdx.x]);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    const u32 own = of_warps[threadIdx.x % 32], total = __reduce_add_sync(~0u, own);
    if (target == 0) target = max(min(__float2uint_ru(share * total), total), 1u);
    const int warp = crossing_lane(own, target), bin = warp * 32 + crossing_lane(bins[warp * 32 + threadIdx.x % 32], target);
    __syncthreads();
    return bin;
}

// The rank at which the sum of weight(rank), from the top, reaches `target`.
template <class Weight> DEVICE u32 cut(const Arguments& args, Weight weight, u32 target, float share) {
    bins[threadIdx.x] = 0;
    __syncthreads();
    for_logits(args, threadIdx.x, [&](int, u32 rank) { if (const u32 own = weight(rank)) atomicAdd(bins + rank / 64, own); });
    const u32 coarse = crossing_bin(target, share);
    bins[threadIdx.x] = 0;
    __syncthreads();
    for_logits(args, threadIdx.x, [&](int, u32 rank) { if (rank / 64 == coarse) atomicAdd(bins + rank % 64, weight(rank)); });
    return coarse * 64 + min(crossing_bin(target, 0), 63);
}

// SplitMix64's output function.
DEVICE u64 mixed(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

DEVICE int sample_token(const Arguments& args, const Settings& settings, float max_logit, int position) {
    u32 cutoff = 65535;
    if (settings.top_k) cutoff = cut(args, [](u32) { return 1u; }, settings.top_k, 0);
    const float logit_scale = __fdividef(1.44269504f, settings.temperature);
    float least = 0;
    const auto probability = [&](u32 rank) {  // relative to the likeliest token's
        const float own = exp2f(__fmul_rn(logit_of(rank) - max_logit, logit_scale));
        return rank <= cutoff && own >= least ? own : 0;
    };
    float sum = 0;
    for_logits(args, threadIdx.x, [&](int, u32 rank) { sum += probability(rank); });
    sum = as_float(across_block(as_bits(sum), [](u64 a, u64 b) { return u64(as_bits(as_float(a) + as_float(b))); }));
    const float unit = __fdividef(2147483648.0f, sum);
    const auto weight = [&](u32 rank) { return __float2uint_rn(__fmul_rn(probability(rank), unit)); };
    if (settings.top_p < 1) cutoff = cut(args, weight, 0, settings.top_p);
    least = settings.min_p;

    u32 own = 0, target = 0;
    for_logits(args, threadIdx.x, [&](int, u32 rank) { own += weight(rank); });
    bins[threadIdx.x] = own;
    const u64 random = mixed(settings.key + u64(position) * 0x9E3779B97F4A7C15);
    const int thread = crossing_bin(target, ((random >> 40) + 1) * 0x1p-24f);
    int token = 0;
    if (threadIdx.x == 0) {
        u32 reached = 0;
        for_logits(args, thread, [&](int index, u32 rank) {
            if (reached < target) token = index;
            reached += weight(rank);
        });
    }
    return token;
}

// It never lets the next kernel start early: attention reads the positions before it waits.
extern "C" __global__ void __launch_bounds__(THREADS) sample(const Arguments args) {
    wait_for_earlier_kernels();
    const Settings settings = args.settings[own_row()];
    const int row = own_row(), position = args.positions[row] + 1;
    const auto smaller = [](u64 a, u64 b) { return min(a, b); };
    u32 top = ~0u, place = 0, before = ~0u;
    for_logits<PARTS * THREADS>(args, blockIdx.x % PARTS * THREADS + threadIdx.x, [&](int token, u32 rank) { if (rank < top) top = rank, place = token; });
    u64 best = across_block(u64(top) << 32 | place, smaller);
    if (threadIdx.x == 0) {
        args.largest[blockIdx.x] = best;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(args.finished + row), "r"(PARTS - 1) : "memory");
    }
    if (!__syncthreads_or(before == PARTS - 1)) return;
    UNROLLED for (int part = 0; part < PARTS; ++part) best = min(best, __ldcg(args.largest + row * PARTS + part));
    const float max_logit = logit_of(best >> 32);
    const bool finite = fabsf(max_logit) < as_float(0x7F800000);
    const int token = finite && settings.temperature > 0 ? sample_token(args, settings, max_logit, position) : u32(best);
    if (threadIdx.x == 0) {
        args.tokens[row] = finite ? token : 0, args.positions[row] = position;
        if (settings.sequence) settings.sequence[position] = finite ? token : 0;
        args.history[position % HISTORY * (gridDim.x / PARTS) + row] = finite ? token : -1;
    }
}
