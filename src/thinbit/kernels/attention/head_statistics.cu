// The `HeadStatistics` of SAMPLES evenly spaced tokens. A block takes a head, and a warp 8 of its channels. Bound by latency.
//
// Softmax ignores a vector that is taken from every key. The balance gives each channel the same rms in the queries as in
// the keys, which leaves their products as they are.
#include "attention/diffusion_fp8.cuh"

struct Arguments {
    Tokens qk[2];
    const int* key_counts;
    HeadStatistics* statistics;
    int heads, queries, keys;
};

extern "C" __global__ void __launch_bounds__(THREADS) head_statistics(const __grid_constant__ Arguments args) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const int batch = blockIdx.x / args.heads, head = blockIdx.x % args.heads, lane = threadIdx.x % 32, eight = threadIdx.x / 32;
    const int keys = args.key_counts ? args.key_counts[batch] : args.keys;
    Eight samples[2][SAMPLES / 32];
    UNROLLED for (int part = 0; part < 2; ++part)
        UNROLLED for (int i = 0; i < SAMPLES / 32; ++i) {
            const int token = u64(2 * (32 * i + lane) + 1) * (part ? keys : args.queries) / (2 * SAMPLES);
            samples[part][i] = args.qk[part].row(batch, token)[head * (HEAD / 8) + eight];
        }
    HeadStatistics& out = args.statistics[blockIdx.x];
    UNROLLED for (int j = 0; j < 8; ++j) {
        const auto mean = [&](int part, float less, bool squared) {
            float sum = 0;
            UNROLLED for (int i = 0; i < SAMPLES / 32; ++i) {
                const float value = value_at(samples[part][i], j) - less;
                sum += squared ? value * value : value;
            }
            return sum_across_lanes(sum) * (1.0f / SAMPLES);
        };
        const float key_mean = mean(1, 0, false);
        const float ratio = __fdividef(mean(1, key_mean, true) + 1e-20f, mean(0, 0, true) + 1e-20f);
        const float balance = exp2f(fminf(fmaxf(0.25f * __log2f(ratio), -MAX_BALANCE), MAX_BALANCE));  // fmaxf drops a NaN
        if (lane == j) out.key_mean[8 * eight + j] = key_mean, out.balance[8 * eight + j] = balance;
    }
}
