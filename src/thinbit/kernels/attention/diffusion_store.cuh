// How diffusion's attention kernels store acc / row_sum, for the rows `query` and `query + 8` of a job's head.
#pragma once
#include "elementwise/tokens.cuh"
#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/bounded_scale.cuh"

constexpr int PIECES = HEAD / 8;  // of a result

DEVICE float exp2_approx(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// The upper row's pieces and then the lower's are dealt out to the row's four lanes.
template <class Arguments, class Job>
DEVICE void store_floats(const Arguments& args, const Job& job, int query, int lane, const float (&acc)[HEAD / 2], const float (&row_sum)[2]) {
    const float by[2] = {__fdividef(1.0f, row_sum[0]), __fdividef(1.0f, row_sum[1])};
    uint4* const row = reinterpret_cast<uint4*>(args.out) + ((u64(job.batch) * args.queries + query) * args.heads + job.head) * PIECES;
    UNROLLED for (int first = 0; first < 2 * PIECES; first += 4) {
        u32 words[4];
        UNROLLED for (int i = 0; i < 4; ++i) {
            const int lower = first + i >= PIECES, at = (first + i) % PIECES * 4 + 2 * lower;
            words[i] = to_halves<FLOAT16>(acc[at] * by[lower], acc[at + 1] * by[lower]);
        }
        transpose_in_quad(words, lane);
        const int piece = first + lane % 4, lower = piece >= PIECES;
        if (piece < 2 * PIECES && query + 8 * lower < args.queries)
            row[piece + lower * (8 * args.heads - 1) * PIECES] = {words[0], words[1], words[2], words[3]};
    }
}

// A word holds two codes of each row, and a lane gets the same piece of both.
template <class Arguments, class Job>
DEVICE void store_codes(const Arguments& args, const Job& job, int query, int lane, const float (&acc)[HEAD / 2], const float (&row_sum)[2]) {
    const float scale = args.bounded.scale(job.batch), by[2] = {__fdividef(1.0f, row_sum[0] * scale), __fdividef(1.0f, row_sum[1] * scale)};
    const u64 token = u64(job.batch) * args.queries + query;
    uint2* const row = reinterpret_cast<uint2*>(static_cast<u8*>(args.out) + token * args.out_stride) + job.head * PIECES;
    if (job.head == 0 && lane % 4 < 2 && query + lane % 4 * 8 < args.queries) args.bounded.scales[token + lane % 4 * 8] = scale;
    UNROLLED for (int first = 0; first < PIECES; first += 4) {
        u32 words[4];
        UNROLLED for (int i = 0; i < 4; ++i) {
            const int at = min(first + i, PIECES - 1) * 4;
            words[i] = four_codes(acc[at] * by[0], acc[at + 1] * by[0], acc[at + 2] * by[1], acc[at + 3] * by[1]);
        }
        transpose_in_quad(words, lane);
        UNROLLED for (int lower = 0; lower < 2; ++lower) {
            const u32 halves = lower ? 0x7632 : 0x5410, piece = first + lane % 4;
            if (piece < PIECES && query + 8 * lower < args.queries)
                row[piece + lower * args.out_stride] = {permute(words[0], words[1], halves), permute(words[2], words[3], halves)};
        }
    }
}
