// Copies integers from the host's pinned memory, which the kernel reads in place. Bound by the latency of that.
// A copy engine would need more of the host's time, and the stream would have to wait for another engine.
//
// Some integers depend on the tokens of an earlier step, which the host has not read. `resolve` in upload.py is the reference.

// A warp takes one, and each lane an entry of both arrays.
struct Dependent {
    int head[32];  // drafts, padded with -1, and from MAX_DRAFTS on the fields that `apply` names
    int options[32];
};

struct Arguments {
    int* busy;  // in the host's memory. It becomes 0 once `from` has been read
    const int4* from;
    int4* to;
    const long long* earlier;
    int vectors, dependent_count;  // in `from`, the dependents follow the vectors
    int tokens;  // among the first `tokens` integers, -1 - i stands for earlier[i]
};

DEVICE int2 own_entries(const Arguments& args, int index) {
    if (index >= args.dependent_count) return {};
    const Dependent& own = reinterpret_cast<const Dependent*>(args.from + args.vectors)[index];
    return {__ldcv(own.head + threadIdx.x % 32), __ldcv(own.options + threadIdx.x % 32)};
}

DEVICE void apply(const Arguments& args, int2 entries) {
    const auto field = [&](int index) { return __shfl_sync(~0u, entries.x, MAX_DRAFTS + index); };
    const int lane = threadIdx.x % 32, row = field(0), first = field(1), step = field(2), count = field(3), has_options = field(4);
    const bool right = lane < MAX_DRAFTS && entries.x >= 0 && __ldcg(args.earlier + row + lane) == entries.x;
    const int accepted = __ffs(~__ballot_sync(~0u, right)) - 1, option = __shfl_sync(~0u, entries.y, accepted + lane);
    if (lane >= count) return;
    int* own = reinterpret_cast<int*>(args.to) + first + lane * step;
    *own = !has_options ? *own + accepted : option < 0 ? int(__ldcg(args.earlier + ~option)) : option;
}

// It lets no kernel start early: those of a pass read their inputs before they wait.
extern "C" __global__ void __launch_bounds__(THREADS) upload(const Arguments args) {
    constexpr int DEPTH = 4;
    int2 entries = own_entries(args, threadIdx.x / 32);
    for (int first = threadIdx.x; first == threadIdx.x || first < args.vectors; first += DEPTH * THREADS) {
        int4 loaded[DEPTH];
        UNROLLED for (int i = 0; i < DEPTH; ++i)
            if (first + i * THREADS < args.vectors) loaded[i] = __ldcv(args.from + first + i * THREADS);
        wait_for_earlier_kernels();
        UNROLLED for (int i = 0; i < DEPTH; ++i) {
            const int at = first + i * THREADS;
            if (at >= args.vectors) break;
            const auto resolved = [&](int value, int j) { return value < 0 && 4 * at + j < args.tokens ? int(__ldcg(args.earlier + ~value)) : value; };
            args.to[at] = {resolved(loaded[i].x, 0), resolved(loaded[i].y, 1), resolved(loaded[i].z, 2), resolved(loaded[i].w, 3)};
        }
    }
    __syncthreads();
    for (int index = threadIdx.x / 32; index < args.dependent_count; entries = own_entries(args, index += THREADS / 32)) apply(args, entries);
    __syncthreads();
    if (threadIdx.x == 0) *static_cast<volatile int*>(args.busy) = 0;
}
