// out = silu(gate) * up, where both may be columns of a wider matrix. Bound by memory.

using Vec8 = Vector<u32, 4>;  // eight 16-bit floats

struct Arguments {
    const Vec8* gate;
    const Vec8* up;
    Vec8* out;
    u32 vectors, row_vectors, stride;  // all in units of Vec8
};

extern "C" __global__ void __launch_bounds__(THREADS) swiglu(const Arguments args) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const u32 index = blockIdx.x * THREADS + threadIdx.x, from = index / args.row_vectors * args.stride + index % args.row_vectors;
    if (index >= args.vectors) return;
    const Vec8 gate = args.gate[from], up = args.up[from];
    const auto gated = [&](int i, int half) { return silu(to_float<FLOAT16>(gate.at[i], half)) * to_float<FLOAT16>(up.at[i], half); };
    Vec8 out;
    UNROLLED for (int i = 0; i < 4; ++i) out.at[i] = to_halves<FLOAT16>(gated(i, 0), gated(i, 1));
    args.out[index] = out;
}
