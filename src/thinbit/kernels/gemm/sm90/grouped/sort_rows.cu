// Sorts rows by their expert, in one block, and cuts each expert's into groups of at most `slots`. The groups that
// are left over are empty. The order inside an expert varies from run to run, but no row's result depends on it.
#include "gemm/sm90/grouped/groups.cuh"

struct Arguments {
    const long long* ids;
    int* order;
    Group* groups;
    int rows, slots, group_count;
};

extern "C" __global__ void __launch_bounds__(THREADS) sort_rows(const Arguments args) {
    __shared__ int counts[EXPERTS + 1], places[EXPERTS + 1], first_groups[EXPERTS + 2];
    let_next_kernel_start();
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += THREADS) counts[expert] = 0;
    __syncthreads();
    wait_for_earlier_kernels();
    for (int row = threadIdx.x; row < args.rows; row += THREADS) atomicAdd(&counts[expert_of(args.ids[row])], 1);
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
                if (expert <= EXPERTS) (i ? first_groups : places)[expert] = before[i] + through - own[i];
                before[i] += __shfl_sync(~0u, through, 31);
            }
        }
        if (threadIdx.x == 0) first_groups[EXPERTS + 1] = before[1];
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += THREADS)
        for (int done = 0, group = first_groups[expert]; done < counts[expert]; done += args.slots, ++group)
            args.groups[group] = {expert, places[expert] + done, min(args.slots, counts[expert] - done)};
    for (int group = first_groups[EXPERTS + 1] + threadIdx.x; group < args.group_count; group += THREADS) args.groups[group] = {};
    __syncthreads();
    for (int row = threadIdx.x; row < args.rows; row += THREADS)
        args.order[atomicAdd(&places[expert_of(args.ids[row])], 1)] = row;
}
