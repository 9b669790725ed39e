// Causal attention over the KV cache, which already holds the queries' own tokens, with an online softmax.
//
// It is compiled for a head SIZE, a GROUP of query heads that share a key, and the cache's TYPE.
// The cache is paged unless PAGE is 0. Then the work comes as a list of parts, and those of prompts have up to TILE tokens.
#include "attention/cache.h"

typedef struct Attention Attention;
struct Attention {
    Heads queries, gates, y;  // the queries are scaled
    Cache cache;
    Array sinks;
    const int* positions;
    const Part* parts;
    const int* tables;
    float* partials;  // of a decoding step: [slot, KV head, split]
    int slot, tokens;  // of a prefill
    int window;
    float cap;
};

enum { VECTORS = (SIZE + LANES - 1) / LANES, PADDED = VECTORS * LANES };
#define MASKED -1e30f

// One head's keys or values, from a position on.
typedef struct {
    Array items;
    const float* scales;
    int place, length;  // in a paged cache, `length` is the distance between two pages
    const int* page;
} Ring;

// `sequence` is its slot, or where its page table starts.
INLINE Ring ring_at(const Attention* args, int side, int sequence, int head, int position) {
    const Cache* cache = &args->cache;
    const size_t first = first_place(cache, side, PAGE ? 0 : sequence, head);
    Ring ring = {row_of((Array){cache->items.data, SIZE, TYPE}, first), TYPE == E4M3 ? cache->scales + first : NULL, position % cache->length, cache->length};
    if (PAGE) {
        ring.page = args->tables + sequence + position / cache->length, ring.length = cache->kv_heads * PAGE;
        ring.place += *ring.page * ring.length;
    }
    return ring;
}

// The one token that a decoding step has of a sequence.
INLINE Part decoded(const Attention* args, int index) {
    return PAGE ? args->parts[index] : (Part){.row = index, .count = 1, .start = args->positions[index], .table = index};
}

INLINE Floats read_ring(Ring ring, int vector) {
    const Floats values = load(row_of(ring.items, ring.place), vector * LANES, SIZE);
    return TYPE == E4M3 ? values * ring.scales[ring.place] : values;
}

INLINE void advance(Ring* ring) {
    const u8* ahead = PAGE ? row_of(ring->items, ring->page[1] * ring->length + (ring->place & (PAGE - 1))).data : row_of(ring->items, ring->place).data + 4096;
    UNROLLED for (int line = 0; line < SIZE * size_of(TYPE); line += 64) __builtin_prefetch(ahead + line);
    ++ring->place;
    if (PAGE && !(ring->place & (PAGE - 1))) ring->place = *++ring->page * ring->length;
    if (!PAGE && ring->place == ring->length) ring->place = 0;
}

INLINE void store_result(const Attention* args, int token, int head, int i, Floats values) {
    if (args->gates.data) values *= sigmoid(load(floats_at(head_at(args->gates, token, head)), i, SIZE));
    store(floats_at(head_at(args->y, token, head)), i, SIZE, values);
}

// Decoding is bound by reading the cache. Lanes run along the head, and a task takes one split of a KV head's positions.

enum { STEP_KEYS = 32, FEWEST_KEYS = 64, PARTIAL_FLOATS = GROUP * (SIZE + 2) };
enum { HELD = LANES == 8 ? 12 : 24, SLAB = GROUP >= HELD ? 1 : HELD / GROUP };  // vectors of accumulators in registers

// Lane i gets the sum of vector i.
INLINE Floats sums_of(Floats* vectors) {
    UNROLLED for (int count = LANES / 2; count; count /= 2) UNROLLED for (int i = 0; i < count; ++i) {
        const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
#if LANES == 16
        const Register even = (Register)(lane_numbers() * 2), odd = (Register)(lane_numbers() * 2 + 1);
        vectors[i] = _mm512_permutex2var_ps(a, even, b) + _mm512_permutex2var_ps(a, odd, b);
#elif LANES == 8
        if (count > 1) vectors[i] = _mm256_hadd_ps(a, b);
        else vectors[i] = _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
#else
        vectors[i] = vpaddq_f32(a, b);
#endif
    }
    return vectors[0];
}

TASK(attend_split, Attention) {
    const int split = task % SPLITS, head = task / SPLITS % args->cache.kv_heads;
    const Part part = decoded(args, task / SPLITS / args->cache.kv_heads);
    if (!part.count) return;
    const int count = min(part.start + 1, args->window), share = max(FEWEST_KEYS, round_up(cdiv(count, SPLITS), STEP_KEYS));
    float* partial = args->partials + (size_t)task * PARTIAL_FLOATS;
    int left = min(share, count - split * share);
    if (left <= 0) {
        for (int g = 0; g < GROUP; ++g) partial[g * (SIZE + 2) + SIZE + 1] = 0;
        return;
    }
    const int first = part.start + 1 - count + split * share;
    Ring keys = ring_at(args, KEYS, part.table, head, first), values = ring_at(args, VALUES, part.table, head, first);
    Floats queries[GROUP][VECTORS], results[GROUP][VECTORS] = {}, totals[GROUP] = {};
    float tops[GROUP];
    for (int g = 0; g < GROUP; ++g) {
        tops[g] = MASKED;
        for (int v = 0; v < VECTORS; ++v) queries[g][v] = load(floats_at(head_at(args->queries, part.row, head * GROUP + g)), v * LANES, SIZE);
    }
    for (; left > 0; left -= STEP_KEYS) {
        const int here = min(left, STEP_KEYS);
        Floats products[GROUP][STEP_KEYS];
        for (int key = 0; key < STEP_KEYS; ++key) {
            Floats sums[GROUP] = {};
            if (key < here) {
                _Pragma("GCC unroll 8") for (int v = 0; v < VECTORS; ++v) {
                    const Floats own = read_ring(keys, v);
                    UNROLLED for (int g = 0; g < GROUP; ++g) sums[g] = fmadd(own, queries[g][v], sums[g]);
                }
                advance(&keys);
            }
            UNROLLED for (int g = 0; g < GROUP; ++g) products[g][key] = sums[g];
        }
        _Alignas(64) float weights[GROUP][STEP_KEYS];
        float decays[GROUP];
        for (int g = 0; g < GROUP; ++g) {
            Floats top = splat(tops[g]);
            FOR_VECTORS(key, STEP_KEYS) {
                Floats scores = sums_of(products[g] + key);
                scores = choose(lane_numbers() + key < here, args->cap ? soft_cap(scores, args->cap) : scores, splat(MASKED));
                STORE(weights[g] + key, scores), top = larger(top, scores);
            }
            const float new_top = max_of(top);
            decays[g] = exp_of(splat(tops[g] - new_top))[0], tops[g] = new_top, totals[g] *= decays[g];
            FOR_VECTORS(key, STEP_KEYS) {
                const Floats own = exp_of(LOAD(Floats, weights[g] + key) - new_top);
                STORE(weights[g] + key, own), totals[g] += own;
            }
        }
        const Ring start = values;
        for (int slab = 0; slab < VECTORS; slab += SLAB) {
            enum { WIDTH = SLAB < VECTORS ? SLAB : VECTORS };
            const int base = min(slab, VECTORS - WIDTH);  // the last slab overlaps the one before it
            Floats sums[GROUP][WIDTH] = {};
            values = start;
            for (int key = 0; key < here; ++key, advance(&values)) UNROLLED for (int v = 0; v < WIDTH; ++v) {
                const Floats own = read_ring(values, base + v);
                UNROLLED for (int g = 0; g < GROUP; ++g) sums[g][v] = fmadd(own, splat(weights[g][key]), sums[g][v]);
            }
            UNROLLED for (int g = 0; g < GROUP; ++g) UNROLLED for (int v = 0; v < WIDTH; ++v)
                if (base + v >= slab) results[g][base + v] = fmadd(results[g][base + v], splat(decays[g]), sums[g][v]);
        }
    }
    for (int g = 0; g < GROUP; ++g, partial += SIZE + 2)
        memcpy(partial, results[g], SIZE * sizeof(float)), partial[SIZE] = tops[g], partial[SIZE + 1] = sum_of(totals[g]);
}

// A task takes a slot.
TASK(merge_splits, Attention) {
    const Part part = decoded(args, task);
    if (!part.count) return;
    for (int head = 0; head < args->cache.kv_heads * GROUP; ++head) {
        float* first = args->partials + ((size_t)task * args->cache.kv_heads + head / GROUP) * SPLITS * PARTIAL_FLOATS + head % GROUP * (SIZE + 2);
        const float sink = args->sinks.data ? value_at(args->sinks, head) : MASKED;
        float top = sink, weights[SPLITS];
        int splits = 0;
        for (; splits < SPLITS && first[splits * PARTIAL_FLOATS + SIZE + 1] != 0; ++splits) top = __builtin_fmaxf(top, first[splits * PARTIAL_FLOATS + SIZE]);
        float total = exp_of(splat(sink - top))[0];
        for (int i = 0; i < splits; ++i) {
            weights[i] = exp_of(splat(first[i * PARTIAL_FLOATS + SIZE] - top))[0];
            total += weights[i] * first[i * PARTIAL_FLOATS + SIZE + 1];
        }
        FOR_VECTORS(d, SIZE) {
            Floats sum = {};
            for (int i = 0; i < splits; ++i) sum = fmadd(splat(weights[i]), load(floats_at(first + i * PARTIAL_FLOATS), d, SIZE), sum);
            store_result(args, part.row, head, d, sum * (1 / total));
        }
    }
}

// Prefill is bound by arithmetic. Lanes run along the queries of one KV head, so the softmax never crosses them, and keys and
// values are broadcast. A bfloat16 cache is multiplied in bfloat16 where the CPU can, with two values in each lane.

enum { ACROSS = QUERIES / LANES, DOWN = 4, BLOCK_KEYS = 64, PAIRS = HAS_BFLOAT16 && TYPE == BFLOAT16, PER_LANE = PAIRS ? 2 : 1 };

INLINE Floats pair(Floats first, Floats second) { return (Floats)(round_to_bfloat16(first) >> 16 | (round_to_bfloat16(second) & 0xFFFF0000)); }

// sums[row] += the sum over k of broadcast[row * row_stride + k * stride] * lanes[k]
INLINE void accumulate(Floats (*sums)[ACROSS], const float* broadcast, int row_stride, int stride, Floats (*lanes)[ACROSS], int depth) {
    for (int k = 0; k < depth; ++k) UNROLLED for (int row = 0; row < DOWN; ++row) {
        const Floats value = (Floats)splat_int(LOAD(int, broadcast + row * row_stride + k * stride));
        UNROLLED for (int i = 0; i < ACROSS; ++i) {
#if HAS_BFLOAT16
            if (PAIRS) sums[row][i] = dot_bfloat16(sums[row][i], value, lanes[k][i]);
#endif
            if (!PAIRS) sums[row][i] = fmadd(value, lanes[k][i], sums[row][i]);
        }
    }
}

#define FOR_TILE(row, i) UNROLLED for (int row = 0; row < DOWN; ++row) UNROLLED for (int i = 0; i < ACROSS; ++i)

// With PAIRS, a key's neighbouring values share a lane, and so do the values of neighbouring positions.
INLINE void gather(Ring* keys, Ring* values, int count, float (*own_keys)[PADDED], float (*own_values)[PADDED]) {
    for (int key = 0; key < round_up(count, DOWN); ++key) {
        for (int v = 0; v < VECTORS; ++v) {
            store_whole((u8*)own_keys[key] + v * LANES * 4 / PER_LANE, PAIRS ? BFLOAT16 : FLOAT32, key < count ? read_ring(*keys, v) : (Floats){});
            float* to = own_values[key / PER_LANE] + v * LANES;
            const Words value = key < count ? (Words)read_ring(*values, v) : (Words){};
            STORE(to, PAIRS && key % 2 ? value | LOAD(Words, to) >> 16 : value);
        }
        advance(keys), advance(values);
    }
}

// A task takes QUERIES of one sequence's [token, head in the group], for one KV head.
TASK(attend_prompt, Attention) {
    const int tiles = cdiv((PAGE ? TILE : args->tokens) * GROUP, QUERIES), head = task / tiles % args->cache.kv_heads, first_row = task % tiles * QUERIES;
    const Part part = PAGE ? args->parts[task / tiles / args->cache.kv_heads] : (Part){.count = args->tokens, .start = args->positions[0], .table = args->slot};
    const int rows = part.count * GROUP;
    if (first_row >= rows) return;
    Floats queries[PADDED][ACROSS] = {}, results[PADDED][ACROSS] = {}, tops[ACROSS], totals[ACROSS];
    Ints positions[ACROSS];
    for (int index = 0; index < QUERIES; ++index) {
        const int row = min(first_row + index, rows - 1), own_head = head * GROUP + row % GROUP, i = index / LANES, lane = index % LANES;
        const float* query = head_at(args->queries, part.row + row / GROUP, own_head);
        for (int d = 0; d < SIZE; ++d) queries[d][i][lane] = query[d];
        positions[i][lane] = part.start + row / GROUP;
        tops[i][lane] = args->sinks.data ? value_at(args->sinks, own_head) : MASKED / 2, totals[i][lane] = args->sinks.data != NULL;
    }
    if (PAIRS) for (int d = 0; d < PADDED / 2; ++d) for (int i = 0; i < ACROSS; ++i) queries[d][i] = pair(queries[2 * d][i], queries[2 * d + 1][i]);

    const int earliest = positions[0][0], latest = positions[ACROSS - 1][LANES - 1], window = args->window, start = max(0, earliest + 1 - window);
    Ring keys = ring_at(args, KEYS, part.table, head, start), values = ring_at(args, VALUES, part.table, head, start);
    for (int first = start; first <= latest; first += BLOCK_KEYS) {
        const int count = min(BLOCK_KEYS, latest + 1 - first), padded = round_up(count, DOWN);
        _Alignas(64) float own_keys[BLOCK_KEYS][PADDED], own_values[BLOCK_KEYS][PADDED];
        gather(&keys, &values, count, own_keys, own_values);

        Floats weights[BLOCK_KEYS][ACROSS], new_tops[ACROSS], decays[ACROSS];
        UNROLLED for (int i = 0; i < ACROSS; ++i) new_tops[i] = tops[i];
        for (int key = 0; key < padded; key += DOWN) {
            Floats scores[DOWN][ACROSS] = {};
            accumulate(scores, own_keys[key], PADDED, 1, queries, cdiv(SIZE, PER_LANE));
            FOR_TILE(row, i) weights[key + row][i] = scores[row][i];
        }
        if (args->cap || first + padded - 1 > earliest || latest - first >= window) for (int key = 0; key < padded; ++key) for (int i = 0; i < ACROSS; ++i) {
            const Ints distances = positions[i] - (first + key);
            weights[key][i] = choose((distances >= 0) & (distances < window), args->cap ? soft_cap(weights[key][i], args->cap) : weights[key][i], splat(MASKED));
        }
        for (int key = 0; key < padded; ++key) UNROLLED for (int i = 0; i < ACROSS; ++i) new_tops[i] = larger(new_tops[i], weights[key][i]);
        UNROLLED for (int i = 0; i < ACROSS; ++i) decays[i] = exp_of(tops[i] - new_tops[i]), tops[i] = new_tops[i], totals[i] *= decays[i];
        for (int key = 0; key < padded; key += 2) UNROLLED for (int i = 0; i < ACROSS; ++i) {
            const Floats even = exp_of(weights[key][i] - tops[i]), odd = exp_of(weights[key + 1][i] - tops[i]);
            totals[i] += even + odd;
            if (PAIRS) weights[key / 2][i] = (Floats)(((Words)even + 0x8000) >> 16 | (((Words)odd + 0x8000) & 0xFFFF0000));
            else weights[key][i] = even, weights[key + 1][i] = odd;
        }
        for (int d = 0; d < SIZE; d += DOWN) {
            Floats sums[DOWN][ACROSS];
            FOR_TILE(row, i) sums[row][i] = results[d + row][i] * decays[i];
            accumulate(sums, own_values[0] + d, 1, PADDED, weights, padded / PER_LANE);
            FOR_TILE(row, i) results[d + row][i] = sums[row][i];
        }
    }
    for (int index = 0; index < min(QUERIES, rows - first_row); ++index) {
        const int row = first_row + index;
        float result[PADDED];
        for (int d = 0; d < PADDED; ++d) result[d] = results[d][index / LANES][index % LANES];
        const float factor = 1 / totals[index / LANES][index % LANES];
        FOR_VECTORS(d, SIZE) store_result(args, part.row + row / GROUP, head * GROUP + row % GROUP, d, LOAD(Floats, result + d) * factor);
    }
}
