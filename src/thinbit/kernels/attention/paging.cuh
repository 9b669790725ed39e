// Consecutive tokens of one sequence, in a pass over a paged KV cache.
#pragma once

struct Part {
    int row;    // of the first token, in the pass
    int count;  // 0 in the parts that a pass does not use
    int start;  // the first token's position
    int table;  // where the sequence's page table starts
    int rope_start;  // the first token's row in RoPE's tables
    int split, splits;  // this many neighbouring parts share the earlier keys among them
    int unused;
};
