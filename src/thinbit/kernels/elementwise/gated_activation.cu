// out = activate(gate, up), where both may be columns of a wider matrix. Bound by memory.
#include "elementwise/activation.cuh"

using Vec8 = Vector<u32, 4>;  // eight 16-bit floats

struct Arguments {
    const Vec8* gate;  // if INTERLEAVED, the rows of both, and `up` is not read
    const Vec8* up;
    const Vec8* bias;  // null, or for each expert a row that holds gate's and up's
    const long long* experts;  // of each row
    Vec8* out;
    u32 vectors, row_vectors, gate_stride, up_stride;  // all in units of Vec8
};

extern "C" __global__ void __launch_bounds__(THREADS) gated_activation(const Arguments args) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const u32 index = blockIdx.x * THREADS + threadIdx.x, row = index / args.row_vectors;
    const u32 column = index % args.row_vectors * (INTERLEAVED ? 2 : 1);
    if (index >= args.vectors) return;
    const Vec8* gate = args.gate + row * args.gate_stride + column;
    const Vec8 given[2] = {*gate, INTERLEAVED ? gate[1] : args.up[row * args.up_stride + column]};
    Vec8 bias[2] = {}, out;
    if (args.bias) {
        const Vec8* from = args.bias + args.experts[row] * 2 * args.row_vectors + column;
        bias[0] = from[0], bias[1] = from[INTERLEAVED ? 1 : args.row_vectors];
    }
    const auto value = [&](int i) { return to_float<FLOAT16>(given[i / 8].at[i / 2 % 4], i % 2) + to_float<FLOAT16>(bias[i / 8].at[i / 2 % 4], i % 2); };
    const auto result = [&](int i) { return INTERLEAVED ? activate(value(2 * i), value(2 * i + 1)) : activate(value(i), value(8 + i)); };
    UNROLLED for (int i = 0; i < 4; ++i) out.at[i] = to_halves<FLOAT16>(result(2 * i), result(2 * i + 1));
    args.out[index] = out;
}
