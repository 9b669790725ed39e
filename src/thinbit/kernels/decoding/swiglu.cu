// out = silu(gate) * up, where both may be columns of a wider matrix. Bound by memory.

using Eight = Vector<u32, 4>;

struct Arguments {
    const Eight* gate;
    const Eight* up;
    Eight* out;
    u32 eights, in_row, stride;  // all count eights
};

extern "C" __global__ void __launch_bounds__(THREADS) swiglu(const Arguments args) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const u32 index = blockIdx.x * THREADS + threadIdx.x, from = index / args.in_row * args.stride + index % args.in_row;
    if (index >= args.eights) return;
    const Eight gate = args.gate[from], up = args.up[from];
    const auto gated = [&](int i, int half) { return silu(widen<FLOAT16>(gate.at[i], half)) * widen<FLOAT16>(up.at[i], half); };
    Eight out;
    UNROLLED for (int i = 0; i < 4; ++i) out.at[i] = narrow_pair<FLOAT16>(gated(i, 0), gated(i, 1));
    args.out[index] = out;
}
