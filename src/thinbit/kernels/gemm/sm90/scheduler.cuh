// Which tiles of y a block computes, and in which order.
#pragma once
#include "gemm/sm90/pipeline.cuh"

// Consecutive tiles walk down a band of x before they move along w, so that the running blocks share both through L2.
//
// With STREAM_K, the tiles that are left after the last whole wave are laid end to end, and their stages are dealt out
// evenly. A cluster's share may hold the end of one tile and a part of the next. It takes that part first and the end
// last, by when the other parts of its tile have arrived.
struct TileScheduler {
    static constexpr int BAND = 2048 / BLOCK_M;
    // TMA is slow to fill rows past the end with zeros, so the last block overlaps the one before it. Not where that
    // would add to y twice, or store two sums of different orders.
    static constexpr bool OVERLAPS = !STREAM_K && (!BY_FRAGMENT || DIVIDES_BY_RMS);
    int down, across, stages, last_m, batch_rows;

    __device__ explicit TileScheduler(const Operands& gemm)
        : down(BY_FRAGMENT && BLOCK_M <= 32 ? 1 : ceil_div(gemm.rows, BLOCK_M)), across(ceil_div(gemm.outputs, BLOCK_N * MULTICAST)),
          stages(ceil_div(gemm.inputs, STAGE_K * HALVES)), last_m(max(gemm.rows - BLOCK_M, 0)), batch_rows(gemm.batch_rows) {
        if constexpr (BATCHED) down = gemm.rows / batch_rows * ceil_div(batch_rows, BLOCK_M);
        if constexpr (X_GROUP_SCALES) last_m = ceil_div(last_m, 4) * 4;  // their copy must start on 16 bytes
    }

    __device__ Share share() const {
        const int cluster = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER, waves = down * across / clusters;
        const int left = down * across - waves * clusters, sharing = min(clusters, left * MOST_SHARES);
        const auto start = [&](int of) { return of < sharing ? of * left * stages / sharing : left * stages; };
        const int low = start(cluster), high = start(cluster + 1), low_tile = low / stages, high_tile = high / stages;
        const bool has_part = high % stages > 0, has_end = high_tile > low_tile;
        int helpers = 0;
        while (has_end && start(cluster - helpers) > low_tile * stages) ++helpers;
        const Share::Piece part = {waves * clusters + high_tile, has_end ? 0 : low % stages, high % stages, 0};
        const Share::Piece end = {waves * clusters + low_tile, low % stages, stages, helpers};
        return {{part, end}, has_part, has_part + waves, has_part + waves + has_end};
    }

    // This cluster's work in each turn, from 0 on. False if it has none.
    __device__ bool find(int turn, Work& work) const {
        const int cluster = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER;
        if constexpr (STREAM_K) {
            const Share& share = stream_k_share();
            if (turn >= share.turns) return false;
            Share::Piece piece = share.pieces[turn > 0 || share.first_wave == 0];
            if (turn >= share.first_wave && turn < share.after_waves) piece = {cluster + (turn - share.first_wave) * clusters, 0, stages, 0};
            work = whole(piece.tile);
            work.begin = piece.begin, work.end = piece.end, work.helpers = piece.helpers;
        } else {
            if (!has_turn(turn)) return false;
            work = whole(cluster + turn * clusters);
        }
        return true;
    }

    // Without STREAM_K.
    __device__ bool has_turn(int turn) const { return int(blockIdx.x / CLUSTER) + turn * int(gridDim.x / CLUSTER) < down * across; }

    __device__ Work first() const {
        Work work = whole(blockIdx.x / CLUSTER);
        if constexpr (STREAM_K) find(0, work);
        return work;
    }

    __device__ Work whole(int index) const {
        int m = 0, n = index;
        if (down > 1) {
            const u32 band = u32(index) / (BAND * across), top = band * BAND, place = index - top * across;
            const u32 height = min(BAND, int(down - top));
            m = top + place % height;
            n = band % 2 ? across - 1 - place / height : place / height;
        }
        const int rank = split_k_rank(), in_batch = ceil_div(batch_rows, BLOCK_M);
        m = BATCHED ? m / in_batch * batch_rows + m % in_batch * BLOCK_M : OVERLAPS ? min(m * BLOCK_M, last_m) : m * BLOCK_M;
        return {m, (n * MULTICAST + multicast_rank()) * BLOCK_N, stages * rank / SPLIT_K, stages * (rank + 1) / SPLIT_K};
    }
};
