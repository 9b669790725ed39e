// Sorts rows by their expert, and cuts each expert's into groups of at most `slots`. The groups that are left over are
// empty. The order inside an expert varies from run to run, but no row's result depends on it.
//
// Every block counts all rows, and places its own share of them.
#include "gemm/sm90/grouped/groups.cuh"

struct Arguments {
    const long long* ids;
    int* order;
    Group* groups;
    int rows, slots, group_count;
};

template <class Visit> DEVICE void for_each_row(const Arguments& args, int begin, int end, Visit visit) {
    constexpr int DEPTH = 8;  // loads in flight
    for (int first = begin + threadIdx.x; first < end; first += DEPTH * THREADS) {
        long long ids[DEPTH];
        UNROLLED for (int i = 0; i < DEPTH; ++i) ids[i] = first + i * THREADS < end ? args.ids[first + i * THREADS] : 0;
        UNROLLED for (int i = 0; i < DEPTH; ++i)
            if (first + i * THREADS < end) visit(first + i * THREADS, expert_of(ids[i]));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) sort_rows(const Arguments args) {
    __shared__ int counts[EXPERTS + 1], places[EXPERTS + 1], first_groups[EXPERTS + 2];
    let_next_kernel_start();
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += THREADS) counts[expert] = 0;
    __syncthreads();
    wait_for_earlier_kernels();
    const int share = ceil_div(args.rows, gridDim.x), begin = min(int(blockIdx.x) * share, args.rows);
    const auto count_row = [&](int, int expert) { atomicAdd(&counts[expert], 1); };
    for_each_row(args, 0, begin, count_row);
    __syncthreads();
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += THREADS) places[expert] = counts[expert];
    __syncthreads();
    for_each_row(args, begin, args.rows, count_row);
    __syncthreads();
    if (threadIdx.x < 32) {
        int before[2] = {};
        for (int expert = threadIdx.x; expert < EXPERTS + 1 + threadIdx.x; expert += 32) {
            const int count = expert <= EXPERTS ? counts[expert] : 0, own[2] = {count, ceil_div(count, args.slots)};
            UNROLLED for (int i = 0; i < 2; ++i) {
                int through = own[i];
                UNROLLED for (int step = 1; step < 32; step *= 2) {
                    const int lower = __shfl_up_sync(~0u, through, step);
                    if (threadIdx.x >= step) through += lower;
                }
                if (expert <= EXPERTS) (i ? first_groups : places)[expert] = (i ? 0 : places[expert]) + before[i] + through - own[i];
                before[i] += __shfl_sync(~0u, through, 31);
            }
        }
        if (threadIdx.x == 0) first_groups[EXPERTS + 1] = before[1];
    }
    __syncthreads();
    if (blockIdx.x == 0) {
        for (int expert = threadIdx.x; expert <= EXPERTS; expert += THREADS)
            for (int done = 0, group = first_groups[expert]; done < counts[expert]; done += args.slots, ++group)
                args.groups[group] = {expert, places[expert] + done, min(args.slots, counts[expert] - done)};
        for (int group = first_groups[EXPERTS + 1] + threadIdx.x; group < args.group_count; group += THREADS) args.groups[group] = {};
    }
    __syncthreads();
    for_each_row(args, begin, min(begin + share, args.rows), [&](int row, int expert) { args.order[atomicAdd(&places[expert], 1)] = row; });
}
