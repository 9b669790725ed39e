// A token's experts and their weights, from the router's logits.
#pragma once

struct Router {
    const u16* logits;  // [token][EXPERTS]
    const u16* expert_scales;  // may be null
    float logit_factor;
};

struct Route {
    int expert;
    float weight;
};

// A whole warp calls it, and lane j gets the expert with the j-th largest logit. Of equal ones, the first comes first.
// A key holds a logit's bits in an order that integers keep, and below them the complement of the expert.
DEVICE Route route_of(const Router& router, int token) {
    constexpr int OWN = ceil_div(EXPERTS, 32);
    const int lane = threadIdx.x % 32;
    u32 keys[OWN], chosen = 0;
    UNROLLED for (int i = 0; i < OWN; ++i) {
        const int expert = 32 * i + lane;
        const u32 bits = __ldcg(router.logits + u64(token) * EXPERTS + min(expert, EXPERTS - 1));
        keys[i] = expert < EXPERTS ? (bits ^ (bits & 0x8000 ? 0xFFFF : 0x8000)) << 16 | (0xFFFF - expert) : 0;
    }
    u32 largest, limit = ~0u;
    UNROLLED for (int j = 0; j < TOP_K; ++j) {
        u32 best = 0;
        UNROLLED for (int i = 0; i < OWN; ++i) best = max(best, keys[i] <= limit ? keys[i] : 0);
        best = __reduce_max_sync(~0u, best);
        if (j == 0) largest = best;
        if (j == lane || j == 0) chosen = best;
        limit = best - 1;
    }
    const auto logit = [](u32 key) { return to_float<FLOAT16>(key >> 16 ^ (key >> 31 ? 0x8000 : 0xFFFF), 0); };
    const auto share = [&](u32 key) { return __expf((logit(key) - logit(largest)) * router.logit_factor); };
    float total = NORMALIZED && lane < TOP_K ? share(chosen) : 0;
    UNROLLED for (int i = 0; i < (NORMALIZED ? 0 : OWN); ++i) total += keys[i] ? share(keys[i]) : 0;
    const int expert = 0xFFFF - (chosen & 0xFFFF);
    const float scale = router.expert_scales ? to_float<FLOAT16>(router.expert_scales[expert], 0) : 1.0f;
    return {expert, __fdividef(share(chosen), sum_across_lanes(total)) * scale};
}
