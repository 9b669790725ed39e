// Copies integers from the host's pinned memory, which the kernel reads in place. Bound by the latency of that.
// A copy engine would need more of the host's time, and the stream would have to wait for another engine.

struct Arguments {
    int* busy;  // in the host's memory. It becomes 0 once `from` has been read
    const int4* from;
    int4* to;
    const long long* earlier;
    int vectors, tokens;  // among the first `tokens` integers, -1 - i stands for earlier[i]
};

// It lets no kernel start early: those of a pass read their inputs before they wait.
extern "C" __global__ void __launch_bounds__(THREADS) upload(const Arguments args) {
    constexpr int DEPTH = 4;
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
    if (threadIdx.x == 0) *static_cast<volatile int*>(args.busy) = 0;
}
