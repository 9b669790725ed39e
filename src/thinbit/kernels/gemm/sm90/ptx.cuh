// Hopper's mbarriers, TMA copies and wgmma. Shared memory is addressed by 32-bit offsets.
#pragma once

struct alignas(64) TensorMap { u64 opaque[16]; };

extern __shared__ __align__(1024) u8 shared_memory[];

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE u32 address_in(int rank, const void* pointer) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
    return address;
}

DEVICE bool elected() {
    u32 chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }
DEVICE void warpgroup_sync(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

// A phase ends when `arrivals` threads have arrived and the bytes that they announced have landed.
struct Barrier {
    u64 state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    __device__ void arrive(bool chosen) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::
                         "r"(shared_address(this)), "r"(int(chosen)) : "memory");
    }
    __device__ void arrive_in(int rank, bool chosen) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
                         "r"(address_in(rank, this)), "r"(int(chosen)) : "memory");
    }
    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    __device__ void wait(u32 parity) {
        asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::
                         "r"(shared_address(this)), "r"(parity) : "memory");
    }
};

DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

DEVICE void bulk_copy(void* to, const void* from, int bytes, Barrier& landed, u64 policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)), "l"(from), "r"(bytes),
                 "r"(shared_address(&landed)), "l"(policy) : "memory");
}

// What lies outside the matrix arrives as zeros.
DEVICE void tma_load(void* to, const TensorMap& from, int column, int row, Barrier& landed, u64 policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)), "l"(&from), "r"(column), "r"(row),
                 "r"(shared_address(&landed)), "l"(policy) : "memory");
}

// Rows from `row` on, a multiple of 16. Of every 16, the even ones land first and then the odd ones.
DEVICE void tma_load_even_rows_first(void* to, const TensorMap& from, int column, int row, Barrier& landed, u64 policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, 0, 0, %3}], [%4], %5;" ::"r"(shared_address(to)), "l"(&from), "r"(column), "r"(row / 16),
                 "r"(shared_address(&landed)), "l"(policy) : "memory");
}

// One read from L2, to the same place in each of the cluster's `blocks`, a bit mask.
DEVICE void tma_load_multicast(void* to, const TensorMap& from, int column, int row, Barrier& landed, u16 blocks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)), "l"(&from), "r"(column), "r"(row),
                 "r"(shared_address(&landed)), "h"(blocks) : "memory");
}

DEVICE void tma_store(const TensorMap& to, int column, int row, const void* from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group;" ::"l"(&to), "r"(column), "r"(row), "r"(shared_address(from)) : "memory");
}

DEVICE void tma_store(const TensorMap& to, int column, int row, const void* from, u64 policy) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], %4;"
                 "cp.async.bulk.commit_group;" ::"l"(&to), "r"(column), "r"(row), "r"(shared_address(from)), "l"(policy) : "memory");
}

// To a tensor of three dimensions. What lies outside it is dropped.
template <bool ADD> DEVICE void tma_store_3d(const TensorMap& to, int column, int row, int plane, const void* from) {
#define SEND(instruction)                                                                                              \
    asm volatile(instruction ".bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;" ::"l"(&to), "r"(column), \
                 "r"(row), "r"(plane), "r"(shared_address(from)) : "memory")
    if constexpr (ADD) SEND("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add");
    else SEND("cp.async.bulk.tensor.3d.global.shared::cta");
#undef SEND
}

template <int PENDING> DEVICE void wait_until_boxes_are_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// A store to another block's shared memory.
DEVICE void send(int rank, float4* to, float4 values, Barrier& landed) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::
                     "r"(address_in(rank, to)), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w),
                 "r"(address_in(rank, &landed)) : "memory");
}

// Four 8 x 8 fragments, transposed. Lane 8i + r gives the address of row r of the i-th.
DEVICE void store_transposed(void* to, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)),
                 "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// The same, not transposed.
DEVICE void store_fragments(void* to, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)),
                 "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// Four 8 x 8 fragments. Lane 8i + r gives the address of row r of the i-th.
DEVICE void load_fragments(u32 (&to)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

// A wgmma matrix descriptor: rows of 128 swizzled bytes, so 1024 bytes from one 8 rows to the next.
struct Descriptor {
    u32 low;

    __device__ explicit Descriptor(const void* tile) : low((shared_address(tile) & 0x3FFFF) >> 4) {}
    __device__ Descriptor after(u32 bytes) const {
        Descriptor moved = *this;
        return moved.low += bytes / 16, moved;
    }
    __device__ u64 at(int byte) const { return u64(1 << 30 | 1024 >> 4) << 32 | (low + byte / 16); }
};

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Of four neighbouring lanes, lane i gets every lane's word i.
DEVICE void transpose_in_quad(u32 (&words)[4], int lane) {
    UNROLLED for (int i = 0; i < 4; ++i) {
        const int step = 1 + i / 2, low = step == 1 ? i * 2 : i - 2;
        const u32 got = __shfl_xor_sync(~0u, lane & step ? words[low] : words[low + step], step);
        words[low] = lane & step ? got : words[low], words[low + step] = lane & step ? words[low + step] : got;
    }
}

// Keeps the compiler from moving uses of these registers across the `mma_begin` or `mma_wait` next to it.
template <int COUNT> DEVICE void pin(float (&values)[COUNT]) {
    UNROLLED for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}
template <class Word, int COUNT> DEVICE void pin(Word (&values)[COUNT]) {
    UNROLLED for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(values[i])::"memory");
}
