// A tiled weight as a bfloat16 or float16 matrix, padded to whole tiles. Bound by memory.
//
// A block dequantizes one tile. Each warp passes its 16 rows through shared memory, so that it stores whole lines.
#include "gemm/sm90/dequantize.cuh"

struct Arguments {
    const u8* tiles;
    const float* row_scales;
    uint4* out;
    u64 outputs, across;  // `across` counts a row's tiles
};

extern "C" __global__ void __launch_bounds__(THREADS) dequantize_tiles(const Arguments args) {
    __shared__ __align__(16) u32 pairs[64][68];  // 4 spare words put a quad's 8 rows in different banks
    wait_for_earlier_kernels();
    const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16, row = top + lane / 4;
    const u32 n = blockIdx.x / u32(args.across) * 64, k = blockIdx.x % u32(args.across);
    PackedTile packed;
    packed.load(args.tiles + u64(blockIdx.x) * TILE_BYTES);
    u32 row_scales[2];
    UNROLLED for (int half = 0; half < 2; ++half)
        row_scales[half] = as_bits(args.row_scales[min(n + row + 8 * half, u32(args.outputs) - 1)]);
    UNROLLED for (int step = 0; step < 8; ++step) {
        u32 values[4];
        dequantize(packed, step, row_scales, values);
        UNROLLED for (int i = 0; i < 4; ++i) {
            const float scale = accumulator_scale(as_float(row_scales[i % 2]));
            pairs[row + i % 2 * 8][step * 8 + i / 2 * 4 + lane % 4] =
                to_halves<FLOAT16>(to_float<FLOAT16>(values[i], 0) * scale, to_float<FLOAT16>(values[i], 1) * scale);
        }
    }
    __syncwarp();
    UNROLLED for (int i = 0; i < 8; ++i) {
        const int line = top + 2 * i + lane / 16;
        args.out[((n + line) * args.across + k) * 16 + lane % 16] = reinterpret_cast<uint4*>(pairs[line])[lane % 16];
    }
}
