// Reads `bytes` from `start`, to measure the memory's bandwidth.
__attribute__((visibility("default"))) int read_memory(const u8* start, size_t bytes) {
    Ints seen = {};
    for (size_t at = 0; at < bytes; at += 64) {
        __builtin_prefetch(start + at + 8192);
        seen ^= LOAD(Ints, start + at);
    }
    return sum_of_ints(seen);
}
