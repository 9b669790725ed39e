// y += low_rank @ b.T, for few rows. Four lanes compute one value.
#include "gemm/lora/adapters.cuh"

// Calls visit(a value of b, its column of low_rank) for this lane's values.
template <class Visit> DEVICE void for_own(const Arguments& args, int column, Visit visit) {
    UNROLLED for (int i = 0; i < COUNT; ++i) {
        const Adapter& adapter = args.adapters[i];
        if (const u32 n = column - adapter.first_column; n < adapter.outputs)
            _Pragma("unroll 4") for (int r = threadIdx.x % 4; r < adapter.rank; r += 4)
                visit(adapter.b + (u64(n) * adapter.rank + r) * (WIDE ? 4 : 2), adapter.first_rank + r);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) expand(const __grid_constant__ Arguments args) {
    let_next_kernel_start();
    const int row_blocks = ceil_div(args.outputs, THREADS / 4), row = blockIdx.x / row_blocks;
    const int column = blockIdx.x % row_blocks * (THREADS / 4) + threadIdx.x / 4;
    for_own(args, column, [](const u8* b, int) { asm volatile("prefetch.global.L2 [%0];" ::"l"(b)); });
    wait_for_earlier_kernels();
    u16* y = args.y + u64(row) * args.y_stride + column;
    const bool stores = threadIdx.x % 4 == 0 && column < args.outputs;
    float sum = stores ? to_float<FLOAT16>(*y, 0) : 0;
    for_own(args, column, [&](const u8* b, int at) { sum += (WIDE ? *reinterpret_cast<const float*>(b) : to_float<FLOAT16>(*reinterpret_cast<const u16*>(b), 0)) * args.low_rank[row * args.ranks + at]; });
    UNROLLED for (int step = 1; step < 4; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (stores) *y = to_halves<FLOAT16>(sum, 0);
}
