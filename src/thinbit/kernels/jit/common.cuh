// What every kernel shares. No CUDA header is included, so NVRTC needs no toolkit beside it.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

template <bool CONDITION, class Yes, class No> struct Choice { using Type = Yes; };
template <class Yes, class No> struct Choice<false, Yes, No> { using Type = No; };

template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector {
    T at[COUNT];
};

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE float power_of_two(int exponent) { return as_float((127 + exponent) << 23); }

// Each nibble of `selector` picks one of the bytes of `low` (0 to 3) and `high` (4 to 7). Adding 8 spreads its sign.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

// (value & mask) | bits, in one instruction. The compiler would take two for two constants.
DEVICE u32 mask_or(u32 value, u32 mask, u32 bits) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
    return result;
}

// `set` where the mask has a one, and `clear` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 set, u32 clear) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(set), "r"(clear));
    return result;
}

// Two bfloat16 or float16 values in a word. float16 saturates, as `kernel.narrow` does.
template <bool FLOAT16> DEVICE u32 to_halves(float low, float high) {
    u32 pair;
    if constexpr (FLOAT16) asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <bool FLOAT16> DEVICE float to_float(u32 pair, int half) {
    if constexpr (!FLOAT16) return as_float(half ? pair & 0xFFFF0000 : pair << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair >> 16 * half)));
    return value;
}

// Two e4m3 codes as two float16 values. Before the conversion instruction, their bits read as the values over 256.
DEVICE u32 e4m3_to_float16_pair(u16 codes) {
    u32 pair;
    if constexpr (__CUDA_ARCH__ >= 890) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    else asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(permute(codes, 0, 0x9180) << 7 & 0xBF80BF80), "r"(0x5C005C00));
    return pair;
}

// Over the lanes of a warp that are a multiple of STEP apart. All of them get the sum.
template <int STEP = 1> DEVICE float sum_across_lanes(float value) {
    UNROLLED for (int step = STEP; step < 32; step *= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

// All threads get the sum, which is taken in a fixed order. `of_warps` is shared memory that only this call uses.
// With a BARRIER other than 0, only the block's first WARPS warps take part.
template <int BARRIER = 0, int WARPS> DEVICE float sum_across_block(float value, float (&of_warps)[WARPS]) {
    value = sum_across_lanes(value);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    if constexpr (BARRIER == 0) __syncthreads();
    else asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(WARPS * 32) : "memory");
    value = 0;
    UNROLLED for (int warp = 0; warp < WARPS; ++warp) value += of_warps[warp];
    return value;
}

// acc += a @ b in one warp, for a of 16 x 16 and b of 16 x 8.
template <bool FLOAT16> DEVICE void warp_mma(float* acc, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(types)                                                                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
    if constexpr (FLOAT16) MMA("f16.f16");
    else MMA("bf16.bf16");
#undef MMA
}

DEVICE u64 cache_policy(bool read_once) {
    u64 policy;
    if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// One thread's copy into shared memory. Unlike a load, it needs no room in L1 while it is on its way.
// ptxas 13.0 can turn READ_ONCE's cache hint into an illegal instruction, so only the card that tests run on gets it.
template <bool READ_ONCE = false, class Piece> DEVICE void cp_async(Piece* to, const Piece* from, bool exists = true) {
    const u32 address = __cvta_generic_to_shared(to), bytes = exists ? sizeof(Piece) : 0;  // the rest becomes zero
    if constexpr (sizeof(Piece) < 16)
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(bytes), "n"(sizeof(Piece)) : "memory");
    else if constexpr (READ_ONCE && __CUDA_ARCH__ == 900)
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "l"(cache_policy(true)) : "memory");
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes) : "memory");
}
DEVICE void cp_async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE float silu(float value) { return __fdividef(value, 1 + __expf(-value)); }

DEVICE float fast_tanh(float value) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(value));
    return value;
}

// In its tanh form, times `factor`.
DEVICE float gelu(float value, float factor = 1.0f) {
    const float curve = fast_tanh(value * fmaf(value * value, 0.0356774081f, 0.7978845608f));
    const float half = value * (0.5f * factor);
    return fmaf(half, curve, half);
}

DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// GEMMs fetch their weights before they wait, so a kernel that may write a weight must not call this.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
