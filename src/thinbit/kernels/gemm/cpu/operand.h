// Converts x to a GEMM's OPERAND, after quantizing it as the scheme says. Bound by arithmetic.
//
// A converted row is its values, and then a `Block` for every so many of them.
#pragma once
#include "gemm/cpu/dot.h"

typedef struct {
    float scale;
    u32 offset;  // takes OFFSET out of an accumulator, or else each unit of the zero point
} Block;

typedef struct Converted Converted;
struct Converted {
    u8* rows;
    u64 row_bytes;
    int width;
    int block;  // values under one scale. It divides the weight's group, and keeps an integer sum within 32 bits
};

// How the scheme quantizes activations, as formats/encoding.py does.
typedef struct Quantizer Quantizer;
struct Quantizer {
    float* tensor_amax;  // null unless one scale covers all rows
    int group;  // 0 leaves x as it is
    float largest, smallest_normal;  // the second is 0 for integers
    int mantissa_bits;
    int rule;
};
enum { RULE_FLOAT, RULE_FLOOR, RULE_CEIL };

typedef struct Conversion Conversion;
struct Conversion {
    Array x;
    Converted to;
    Quantizer quantizer;
    int rows, inputs;
    int task_rows;
};

enum { LARGEST_INT16 = 127 * 256 };  // so that the high byte can be signed

INLINE float normal(float scale) { return scale > SMALLEST_NORMAL ? scale : SMALLEST_NORMAL; }
INLINE Block* blocks_of(const Converted* x, u8* row) { return (Block*)(row + (size_t)x->width * OPERAND_BYTES); }

INLINE float amax_between(Array row, int start, int end) {
    Ints amax = {};
    for (int i = start; i < end; i += LANES) amax = track_amax(amax, load(row, i, end));
    return amax_of(amax);
}

INLINE float scale_for(const Quantizer* quantizer, float amax) {
    if (!(amax < INFINITE)) return __builtin_nanf("");
    if (quantizer->rule == RULE_FLOAT) return normal(amax / quantizer->largest);
    const int exponent = max((int)(as_bits(amax) >> 23) - (int)(as_bits(quantizer->largest) >> 23) + 127, 0);
    const float scale = as_float(max(exponent << 23, 1 << 22));
    return quantizer->rule == RULE_CEIL && amax / scale > quantizer->largest ? 2 * scale : scale;
}

// `values` become elements of the scheme's type, and the result is their scale.
INLINE float quantize(const Quantizer* quantizer, Floats* values, int vectors, float amax) {
    const float scale = scale_for(quantizer, amax);
    for (int i = 0; i < vectors; ++i) {
        const Floats scaled = clamp(values[i] / scale, quantizer->largest);
        values[i] = quantizer->smallest_normal ? round_to_grid(scaled, quantizer->mantissa_bits, quantizer->smallest_normal) : to_floats(round_to_ints(scaled));
    }
    return amax ? scale : 0;  // a product of scales that is subnormal would be slow
}

INLINE Block convert_block(u8* to, const Floats* values, int vectors, float scale, bool are_integers) {
#if AS_BYTES
    float inverse = 1;
    if (!are_integers) {
        Ints tracked = {};
        for (int i = 0; i < vectors; ++i) tracked = track_amax(tracked, values[i]);
        const float amax = amax_of(tracked), unit = amax < INFINITE ? normal(amax / LARGEST_INT16) : amax - amax;
        inverse = 1 / unit, scale *= amax ? unit : 0;
    }
    Words sums = {};
    for (int i = 0; i < vectors; ++i) {
        const Ints codes = round_to_ints(values[i] * inverse);
        store_operand(to + i * LANES * OPERAND_BYTES, codes);
        sums += (Words)codes;
    }
    const u32 negated = -(u32)sum_of_ints((Ints)sums);
    return (Block){scale, ZERO_POINT ? negated : negated * OFFSET};
#else
    for (int i = 0; i < vectors; ++i) store_operand(to + i * LANES * OPERAND_BYTES, values[i]);
    return (Block){scale};
#endif
}

TASK(find_tensor_amax, Conversion) {
    int bits = 0;
    for (int row = 0; row < args->rows; ++row) bits = max(bits, as_bits(amax_between(row_of(args->x, row), 0, args->inputs)));
    *args->quantizer.tensor_amax = as_float(bits);
}

INLINE void convert_rows(const Conversion* args, int task, int type) {
    const Conversion own = *args;  // a store of bytes could change anything that a pointer reaches
    const Converted* to = &own.to;
    const Quantizer* quantizer = &own.quantizer;
    const int group = quantizer->group, inputs = own.inputs;
    Floats values[to->block / LANES];
    for (int row = task * own.task_rows; row < min(own.rows, (task + 1) * own.task_rows); ++row) {
        const Array x = row_of((Array){own.x.data, own.x.stride, type}, row);
        u8* converted = to->rows + row * to->row_bytes;
        Block* block = blocks_of(to, converted);
        float amax = quantizer->tensor_amax ? *quantizer->tensor_amax : 0;
        for (int start = 0, group_end = 0; start < to->width; start += to->block) {
            const int vectors = min(to->block, to->width - start) / LANES;
            for (int i = 0; i < vectors; ++i) values[i] = load(x, start + i * LANES, inputs);
            if (group && !quantizer->tensor_amax && start == group_end) amax = amax_between(x, start, min(inputs, group_end += group));
            const float scale = group ? quantize(quantizer, values, vectors, amax) : 1;
            *block++ = convert_block(converted + start * OPERAND_BYTES, values, vectors, scale, group && !quantizer->smallest_normal);
        }
    }
}

TASK(convert, Conversion) { args->x.type == FLOAT32 ? convert_rows(args, task, FLOAT32) : convert_rows(args, task, args->x.type); }
