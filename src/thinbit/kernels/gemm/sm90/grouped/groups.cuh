// Rows that name the same expert. An id that names none counts as the expert EXPERTS.
#pragma once

struct alignas(16) Group {
    int expert, start, count;  // its rows are order[start : start + count]
};

DEVICE int expert_of(long long id) { return id >= 0 && id < EXPERTS ? id : EXPERTS; }
