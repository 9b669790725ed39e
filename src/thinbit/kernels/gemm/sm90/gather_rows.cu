// Some rows of a tiled weight as bfloat16 or float16: an embedding that is tied to a quantized head.
//
// A block takes one tile of one row. No kernel starts before it has waited, so all see what preceded it.
#include "gemm/sm90/dequantize.cuh"

struct Arguments {
    const u8* tiles;
    const float* row_scales;
    const long long* rows;
    u32* out;
    int inputs;
};

extern "C" __global__ void __launch_bounds__(THREADS) gather_rows(const Arguments args) {
    wait_for_earlier_kernels();
    let_next_kernel_start();
    const int inputs = args.inputs, across = ceil_div(inputs, 128), index = blockIdx.x / across, k = blockIdx.x % across;
    const int n = args.rows[index], second = n / 8 % 2;
    PackedTile packed;
    packed.load(args.tiles + (u64(n / 64) * across + k) * TILE_BYTES);
    if (threadIdx.x / 4 != n % 64 / 16 * 8 + n % 8) return;
    const u32 row_scales[2] = {as_bits(args.row_scales[n]), as_bits(args.row_scales[n])};
    const float scale = accumulator_scale(as_float(row_scales[0]));
    UNROLLED for (int step = 0; step < 8; ++step) {
        u32 values[4];
        dequantize(packed, step, row_scales, values);
        UNROLLED for (int half = 0; half < 2; ++half) {
            const u32 pair = second ? values[2 * half + 1] : values[2 * half];
            const int column = k * 128 + step * 16 + half * 8 + threadIdx.x % 4 * 2;
            if (column < inputs)
                args.out[(u64(index) * inputs + column) / 2] = to_halves<FLOAT16>(to_float<FLOAT16>(pair, 0) * scale, to_float<FLOAT16>(pair, 1) * scale);
        }
    }
}
