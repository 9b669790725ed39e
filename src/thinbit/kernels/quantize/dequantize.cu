// Dequantizes in one pass. Bound by memory. A scale covers GROUP columns of SCALE_ROWS rows; 0 rows means all.
#include "quantize/elements.cuh"

struct Arguments {
    Eight* values;
    const u8* codes;
    const void* scales;
    const float* tensor_scale;  // nvfp4's
    u64 vectors;
};

DEVICE u64 load_codes(const u8* from, u64 index) {
    if constexpr (BITS != 6) return reinterpret_cast<const Choice<BITS == 8, u64, u32>::Type*>(from)[index];
    const u32* words = reinterpret_cast<const u32*>(from) + index * 3 / 2;
    return (words[0] | u64(words[1]) << 32) >> index % 2 * 16;
}

DEVICE u32 load_scale(const void* from, u64 index) {
    u64 place = 0;
    if constexpr (SCALE_ROWS == 1) place = index / (GROUP / 8);
    if constexpr (SCALE_ROWS > 1)
        place = index / (COLUMNS / 8) / max(SCALE_ROWS, 1) * (COLUMNS / GROUP) + index % (COLUMNS / 8) / (GROUP / 8);
    return static_cast<const Choice<E8M0_SCALES || E4M3_SCALES, u8, u32>::Type*>(from)[place];
}

// Past the type's range, values saturate.
DEVICE Eight to_eight(const float (&values)[8]) {
    Eight eight;
    UNROLLED for (int i = 0; i < (FLOAT32 ? 8 : 4); ++i) {
        if constexpr (FLOAT32) eight.at[i] = as_bits(larger(-larger(-values[i], -3.40282347e38f), -3.40282347e38f));
        else if constexpr (FLOAT16) eight.at[i] = to_halves<true>(values[2 * i], values[2 * i + 1]);
        else asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(eight.at[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    }
    return eight;
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const Arguments args) {
    wait_for_earlier_kernels();
    const u64 first = u64(blockIdx.x) * THREADS * DEPTH + threadIdx.x;
    u64 codes[DEPTH];
    u32 scales[DEPTH];
    UNROLLED for (int i = 0; i < DEPTH; ++i) {
        const u64 index = min(first + i * THREADS, args.vectors - 1);
        codes[i] = load_codes(args.codes, index), scales[i] = load_scale(args.scales, index);
    }
    UNROLLED for (int i = 0; i < DEPTH; ++i) {
        float scale = E8M0_SCALES ? from_e8m0(scales[i]) : as_float(scales[i]);
        if constexpr (E4M3_SCALES) scale = from_fp8_pair<4>(scales[i], 0) * *args.tensor_scale;
        float values[8];
        UNROLLED for (int j = 0; j < 8; ++j) values[j] = from_codes(codes[i], j) * scale;
        if (first + i * THREADS < args.vectors) args.values[first + i * THREADS] = to_eight(values);
    }
}
