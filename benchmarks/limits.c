/* What one core can do at best, in the kernels' own instructions. */
#include "vectors.h"

/* Reads the bytes once, in four streams. */
__attribute__((visibility("default"))) int read_memory(const char *memory, long size) {
    Ints sum = {0};
    for (long at = 0; at < size / 4; at += 64) {
        UNROLL for (int stream = 0; stream < 4; stream++) {
            prefetch(memory + stream * (size / 4) + at + 1024);
            sum += *(const Ints *)(memory + stream * (size / 4) + at);
        }
    }
    return sum[0];
}

/* Makes this many 8-bit multiplications and additions, in registers. */
__attribute__((visibility("default"))) void multiply_bytes(long count) {
    enum { SUMS = 12 };
    Ints sums[SUMS] = {0}, weights = lane_numbers();
    for (long done = 0; done < count; done += SUMS * LANES * 4) {
        UNROLL for (int sum = 0; sum < SUMS; sum++) {
            __asm__ volatile("" : "+v"(weights), "+v"(sums[sum])); /* So that nothing is merged, or dropped. */
            sums[sum] = add_quads(sums[sum], weights, 0x01020304);
        }
    }
}
