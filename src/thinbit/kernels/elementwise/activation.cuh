// How a gated FFN combines its two projections, as in activation.py.
#pragma once

DEVICE float activate(float gate, float up) {
    if constexpr (!CLAMPED) return (GEGLU ? gelu(gate) : silu(gate)) * up;
    gate = gate > LIMIT ? LIMIT : gate, up = fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up;  // NaN stays NaN
    return __fdividef(gate, 1 + __expf(-ALPHA * gate)) * (up + 1);
}
