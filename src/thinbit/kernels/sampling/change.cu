// Applies a bias, penalties and a grammar's mask to rows of logits, in place. Bound by reading and writing them once.
//
// A block takes THREADS * 8 logits of one row, and counts their tokens in the row's sequence. Nothing is kept between
// steps, so a rejected draft needs no undoing.

struct Change {
    const int* sequence;  // null without penalties
    const float* bias;  // for each token, or null
    const u8* allowed;  // a bit for each token, or null
    int row;
    int prompt, length;  // of the sequence
    float repetition, presence, frequency;
};

struct Arguments {
    Vector<u32, 4>* logits;
    const Change* changes;
    int vectors;  // from one row to the next
    int vocabulary;
    int parts;  // blocks for a row
};

constexpr int TOKENS = THREADS * 8;
constexpr u32 IN_PROMPT = 1u << 31;

extern "C" __global__ void __launch_bounds__(THREADS) change(const Arguments args) {
    __shared__ u32 counts[TOKENS];  // token t of the block is at t % 8 * THREADS + t / 8, free of bank conflicts
    wait_for_earlier_kernels();
    const Change how = args.changes[blockIdx.x / args.parts];
    const int first = blockIdx.x % args.parts * TOKENS;
    UNROLLED for (int j = 0; j < 8; ++j) counts[j * THREADS + threadIdx.x] = 0;
    __syncthreads();
    if (how.sequence) {
        for (int position = threadIdx.x; position < how.length; position += THREADS) {
            const u32 own = how.sequence[position] - first;
            if (own >= TOKENS) continue;
            u32* count = counts + own % 8 * THREADS + own / 8;
            if (position < how.prompt) atomicOr(count, IN_PROMPT);
            else atomicAdd(count, 1);
        }
    }
    __syncthreads();

    const int token = first + threadIdx.x * 8;
    if (token >= args.vocabulary) return;
    Vector<u32, 4>* place = args.logits + u64(how.row) * args.vectors + token / 8;
    Vector<u32, 4> logits = *place;
    const u32 allowed = how.allowed ? how.allowed[token / 8] : 0xFF;
    UNROLLED for (int j = 0; j < 8; ++j) {
        const float before = to_float<FLOAT16>(logits.at[j / 2], j % 2);
        float value = before;
        if (how.bias && token + j < args.vocabulary) value += how.bias[token + j];
        const u32 count = counts[j * THREADS + threadIdx.x], times = count & ~IN_PROMPT;
        if (count) value = value > 0 ? value / how.repetition : value * how.repetition;
        if (times) value -= how.presence + how.frequency * times;
        // `to_halves` saturates float16, so it would make a banned token, and the row's padding, finite.
        const bool banned = !(allowed >> j & 1) || value == as_float(0xFF800000);
        const u32 bits = banned ? (FLOAT16 ? 0xFC00 : 0xFF80) : to_halves<FLOAT16>(value, 0) & 0xFFFF;
        if (banned || value != before) logits.at[j / 2] = permute(logits.at[j / 2], bits, j % 2 ? 0x5410 : 0x3254);
    }
    *place = logits;
}
