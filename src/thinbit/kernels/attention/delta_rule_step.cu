// A gated DeltaNet between its projections, for one new token in every slot. Bound by latency, and with many slots by
// reading and writing the states.
//
// A block takes one value head, and holds its state in registers: a thread has four columns of every GROUPS-th row. It
// reads that, and sums the convolution's earlier taps, while the kernel before it still runs. The result follows from
// the old state S, so one reduction serves both products:
//     update = beta * (v - decay * k @ S),    y = decay * q @ S + dot(q, k) * update
//
// If PAGED, a block takes a part. With SEVERAL tokens, it leaves the state after each in that token's own slot.
#include "attention/paging.cuh"

struct Arguments {
    const u16* projected;  // [slot][q, k, v, z, b, a]
    const int* positions;
    u16* inputs;  // of the convolution: [slot][position % TAPS][channel]
    float4* states;
    const u16 *convolution, *log_rate, *rate_bias, *norm_weight;
    uint2* out;
    float epsilon;
    const Part* parts;
    const int* slots;  // for each row
};

constexpr int CHANNELS = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE;
constexpr int Z = CHANNELS, B = Z + VALUE_HEADS * VALUE_SIZE, A = B + VALUE_HEADS, WIDTH = A + VALUE_HEADS;
constexpr int COLUMNS = VALUE_SIZE / 4, GROUPS = THREADS / COLUMNS, ROWS = KEY_SIZE / GROUPS;
constexpr int OWN_CHANNELS = 2 * KEY_SIZE + VALUE_SIZE, TURNS = ceil_div(OWN_CHANNELS, THREADS), SHARING = VALUE_HEADS / KEY_HEADS;

using Four = Vector<float, 4>;

DEVICE float read(const u16* from) { return to_float<FLOAT16>(*from, 0); }

// Where the head's i-th input lies among the channels.
DEVICE int channel_of(int head, int i) {
    return i < 2 * KEY_SIZE ? (i / KEY_SIZE * KEY_HEADS + head / SHARING) * KEY_SIZE + i % KEY_SIZE : 2 * (KEY_HEADS - 1) * KEY_SIZE + head * VALUE_SIZE + i;
}

DEVICE Four sum_of_groups(const Four (&partials)[GROUPS][COLUMNS], int column) {
    Four sum = {};
    UNROLLED for (int group = 0; group < GROUPS; ++group) {
        const Four part = partials[group][column];
        UNROLLED for (int j = 0; j < 4; ++j) sum.at[j] += part.at[j];
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, SEVERAL ? 1 : 2) delta_rule_step(const Arguments args) {
    __shared__ float qkv[OWN_CHANNELS];
    __shared__ Four partials[2][GROUPS][COLUMNS];
    let_next_kernel_start();
    const int index = blockIdx.x / VALUE_HEADS, head = blockIdx.x % VALUE_HEADS, column = threadIdx.x % COLUMNS, group = threadIdx.x / COLUMNS;
    const Part part = PAGED ? args.parts[index] : Part{index, 1, args.positions[index]};
    if (part.count == 0 || part.split > 0) {
        if (blockIdx.x == 0) wait_for_earlier_kernels();  // the next kernel waits only for this one
        return;
    }
    const int slot = PAGED ? args.slots[part.row] : index;
    int position = part.start;
    float4* own_state = args.states + u64(PAGED ? slot * VALUE_HEADS + head : blockIdx.x) * (KEY_SIZE * COLUMNS) + threadIdx.x;
    Four state[ROWS];
    UNROLLED for (int i = 0; i < ROWS; ++i) {
        const float4 row = PAGED && position == 0 ? float4{} : __ldcs(own_state + i * THREADS);
        state[i] = {row.x, row.y, row.z, row.w};
    }
    u16* ring = args.inputs + u64(slot) * (TAPS * CHANNELS);
    float earlier[TURNS] = {}, last_tap[TURNS], norm_weight[4];
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        const int channel = channel_of(head, min(turn * THREADS + threadIdx.x, OWN_CHANNELS - 1));
        const u16* taps = args.convolution + channel * TAPS + TAPS - 1;
        last_tap[turn] = read(taps);
        UNROLLED for (int back = 1; back < TAPS; ++back)
            earlier[turn] += position >= back ? read(taps - back) * read(ring + (position - back) % TAPS * CHANNELS + channel) : 0;
    }
    UNROLLED for (int j = 0; j < 4; ++j) norm_weight[j] = read(args.norm_weight + 4 * column + j);
    const float rate = __expf(read(args.log_rate + head)), rate_bias = read(args.rate_bias + head);
    wait_for_earlier_kernels();

    _Pragma("unroll 1") for (int token = 0; token < (SEVERAL ? part.count : 1); ++token, ++position) {
        const u16* projected = args.projected + u64(part.row + token) * WIDTH;
        if (token > 0) {
            const int own_slot = args.slots[part.row + token];
            own_state = args.states + u64(own_slot * VALUE_HEADS + head) * (KEY_SIZE * COLUMNS) + threadIdx.x;
            ring = args.inputs + u64(own_slot) * (TAPS * CHANNELS);
            UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
                const int channel = channel_of(head, min(turn * THREADS + threadIdx.x, OWN_CHANNELS - 1));
                earlier[turn] = 0;
                UNROLLED for (int back = 1; back < TAPS; ++back) {
                    if (position < back) break;
                    const int place = (position - back) % TAPS * CHANNELS + channel;
                    const u16 input = back <= token ? projected[channel - back * WIDTH] : args.inputs[u64(slot) * (TAPS * CHANNELS) + place];
                    earlier[turn] += read(args.convolution + channel * TAPS + TAPS - 1 - back) * read(&input);
                    ring[place] = input;
                }
            }
            __syncthreads();  // the last token is done with shared memory
        }
        const float a = read(projected + A + head) + rate_bias, b = read(projected + B + head);
        float z[4];
        u16 inputs[TURNS];
        UNROLLED for (int j = 0; j < 4; ++j) z[j] = read(projected + Z + head * VALUE_SIZE + 4 * column + j);
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) inputs[turn] = projected[channel_of(head, min(turn * THREADS + threadIdx.x, OWN_CHANNELS - 1))];
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            const int i = turn * THREADS + threadIdx.x;
            if (i >= OWN_CHANNELS) break;
            qkv[i] = silu(earlier[turn] + last_tap[turn] * read(inputs + turn));
            if (i >= 2 * KEY_SIZE || head % SHARING == 0) ring[position % TAPS * CHANNELS + channel_of(head, i)] = inputs[turn];
        }
        const float decay = __expf(-rate * (a > 20 ? a : log1pf(__expf(a)))), beta = __fdividef(1, 1 + __expf(-b));
        __syncthreads();

        // q and k get their lengths divided out afterwards.
        const float *q = qkv, *k = qkv + KEY_SIZE, *v = qkv + 2 * KEY_SIZE + 4 * column;
        Four of_q = {}, of_k = {};
        UNROLLED for (int i = 0; i < 4 * ROWS; ++i) {
            of_q.at[i % 4] += q[i / 4 * GROUPS + group] * state[i / 4].at[i % 4];
            of_k.at[i % 4] += k[i / 4 * GROUPS + group] * state[i / 4].at[i % 4];
        }
        partials[0][group][column] = of_q, partials[1][group][column] = of_k;
        float qq = 0, kk = 0, qk = 0;
        UNROLLED for (int first = 0; first < KEY_SIZE; first += 32)
            if (const int i = first + threadIdx.x % 32; i < KEY_SIZE) qq += q[i] * q[i], kk += k[i] * k[i], qk += q[i] * k[i];
        const float q_factor = rsqrtf((sum_across_lanes(qq) + 1e-6f) * KEY_SIZE), k_factor = rsqrtf(sum_across_lanes(kk) + 1e-6f);
        qk = sum_across_lanes(qk);
        __syncthreads();

        Four update = sum_of_groups(partials[1], column);
        UNROLLED for (int j = 0; j < 4; ++j) update.at[j] = beta * (v[j] - decay * k_factor * update.at[j]) * k_factor;
        if (threadIdx.x < 32) {
            Four y = sum_of_groups(partials[0], column);
            float square = 0;
            UNROLLED for (int j = 0; j < 4; ++j) y.at[j] = q_factor * (decay * y.at[j] + qk * update.at[j]), square += y.at[j] * y.at[j];
            const float factor = rsqrtf(sum_across_lanes(group ? 0 : square) * (1.0f / VALUE_SIZE) + args.epsilon);
            UNROLLED for (int j = 0; j < 4; ++j) y.at[j] *= factor * norm_weight[j] * silu(z[j]);
            if (group == 0) args.out[(PAGED ? (part.row + token) * VALUE_HEADS + head : blockIdx.x) * COLUMNS + column] = {to_halves<FLOAT16>(y.at[0], y.at[1]), to_halves<FLOAT16>(y.at[2], y.at[3])};
        }
        UNROLLED for (int i = 0; i < ROWS; ++i) {
            UNROLLED for (int j = 0; j < 4; ++j) state[i].at[j] = decay * state[i].at[j] + k[i * GROUPS + group] * update.at[j];
            __stcs(own_state + i * THREADS, float4{state[i].at[0], state[i].at[1], state[i].at[2], state[i].at[3]});
        }
    }
}
