// Quantizes with a scale for every GROUP values, in one pass. Bound by memory.
//
// The tensor is a flat list of 8-value vectors. Neighbouring lanes hold a group, and reduce its amax by shuffles.
#include "quantize/elements.cuh"

struct Arguments {
    const Eight* values;
    u8* codes;
    void* scales;
    const float* tensor_scale;  // nvfp4's
    u64 vectors;
};

constexpr int LANES = GROUP / 8;

// Every lane calls it. Four lanes' 6-bit codes are three aligned words of 8 bytes.
DEVICE void store_codes(u8* to, u64 index, u64 codes, bool inside) {
    if constexpr (BITS == 6) {
        const int place = threadIdx.x % 4;
        const u64 word = codes >> 16 * place | __shfl_down_sync(~0u, codes, 1) << (48 - 16 * place);
        if (inside && place < 3) reinterpret_cast<u64*>(to)[index / 4 * 3 + place] = word;
    } else if (inside) {
        reinterpret_cast<Choice<BITS == 8, u64, u32>::Type*>(to)[index] = codes;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_groups(const Arguments args) {
    if constexpr (FEEDS_GEMM) let_next_kernel_start();
    wait_for_earlier_kernels();
    const u64 first = u64(blockIdx.x) * THREADS * DEPTH + threadIdx.x;
    Eight vectors[DEPTH];
    UNROLLED for (int i = 0; i < DEPTH; ++i) vectors[i] = args.values[min(first + i * THREADS, args.vectors - 1)];
    UNROLLED for (int i = 0; i < DEPTH; ++i) {
        const u64 index = first + i * THREADS, group = index / LANES;
        const bool inside = index < args.vectors, leads = inside && threadIdx.x % LANES == 0;
        const float amax = amax_across<LANES>(amax_of(vectors[i]));
        float scaled[8];
        if constexpr (E8M0_SCALES) {
            int code = max(int(as_bits(amax) >> 23) - MAX_EXPONENT, 0);
            if constexpr (CEIL) code += amax * power_of_two(127 - code) > LARGEST;
            UNROLLED for (int j = 0; j < 8; ++j) scaled[j] = value_at(vectors[i], j) * power_of_two(127 - code);
            if (leads) static_cast<u8*>(args.scales)[group] = as_bits(amax) >= 0x7F800000 ? 255 : code;
        } else if constexpr (E4M3_SCALES) {
            const float tensor_scale = *args.tensor_scale;
            const u32 code = max(to_fp8_pair<4>(__fdiv_rn(__fdiv_rn(amax, LARGEST), tensor_scale), 0), 1u);
            divide(vectors[i], from_fp8_pair<4>(code, 0) * tensor_scale, scaled);
            if (leads) static_cast<u8*>(args.scales)[group] = code;
        } else {
            const float scale = larger(__fdiv_rn(amax, LARGEST), SMALLEST_SCALE);
            divide(vectors[i], scale, scaled);
            // The GEMM wants them as [group][row], with the rows padded to a multiple of 256.
            constexpr int ACROSS = FEEDS_GEMM ? COLUMNS / GROUP : 1;
            const u64 padded_rows = (args.vectors / LANES / ACROSS + 255) / 256 * 256;
            if (leads) static_cast<float*>(args.scales)[group % ACROSS * padded_rows + group / ACROSS] = scale;
        }
        store_codes(args.codes, index, INTERLEAVED ? interleaved(to_codes(scaled)) : to_codes(scaled), inside);
    }
}
