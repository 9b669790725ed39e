// Reading a tile of the tiled layout: 64 rows by 128 columns of a weight. layout.py says where each bit lies.
#pragma once

constexpr int WORDS = 2 * BITS;  // a thread's 64 codes
constexpr int CODE_BYTES = 128 * WORDS * 4;
constexpr int SCALES = GROUP ? 128 / GROUP : 1;  // of one row
constexpr int SCALE_WORDS = (2 * SCALES * SCALE_BYTES + 3) / 4;
constexpr u32 SYMMETRIC_ZEROS = 0x88888888;  // int4's, in every nibble

// A thread's share of a tile.
struct PackedTile {
    u32 words[WORDS];
    Vector<u32, SCALE_WORDS ? SCALE_WORDS : 1> scales;  // its first row's, then its second's
    u32 zeros;                                          // a byte a group: the first row's in the low nibble

    // From the sections of LANES threads: a whole tile's, or the quarter of one warp. READ_ONCE is for global memory.
    template <int LANES, bool READ_ONCE = false> __device__ void read(const u8* codes, const u8* scales_and_zeros, int thread) {
        const int pair = thread / 4;
        UNROLLED for (int i = 0; i < WORDS / 4; ++i) {
            const uint4* from = reinterpret_cast<const uint4*>(codes) + i * LANES + thread;
            const uint4 loaded = READ_ONCE ? __ldcs(from) : *from;
            words[4 * i] = loaded.x, words[4 * i + 1] = loaded.y, words[4 * i + 2] = loaded.z, words[4 * i + 3] = loaded.w;
        }
        if constexpr (GROUP > 0) scales = reinterpret_cast<const decltype(scales)*>(scales_and_zeros)[pair];
        using Zeros = typename Choice<SCALES == 1, u8, typename Choice<SCALES == 2, u16, u32>::Type>::Type;
        zeros = ZERO_POINT ? reinterpret_cast<const Zeros*>(scales_and_zeros + LANES * SCALE_WORDS)[pair] : SYMMETRIC_ZEROS;
    }

    template <bool READ_ONCE = false> __device__ void load(const u8* packed, int thread = threadIdx.x % 128) {
        read<128, READ_ONCE>(packed, packed + CODE_BYTES, thread);
        __syncwarp();  // one lane tells the rest of the multicast group that the warp is done
    }

    __device__ u32 zero(int row, int group) const { return zeros >> (8 * group + 4 * row) & 15; }
};
