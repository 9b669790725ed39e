// A position in a pipeline of STAGES stages, with the parity of its barriers' phase.
#pragma once

struct Stage {
    int index = 0;
    u32 parity = 0;

    __device__ void advance() {
        if (++index == STAGES) index = 0, parity ^= 1;
    }
};
