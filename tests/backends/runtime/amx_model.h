/* AMX's instructions in plain C, after Intel's manual, for CPUs that lack them. What the hardware refuses traps. */
#include <immintrin.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define __AMX_INT8__ 1
#define syscall(...) 0
#define REQUIRE(condition) ((condition) ? (void)0 : __builtin_trap())

__attribute__((visibility("default"), weak)) atomic_long amx_products;

static _Thread_local uint8_t amx_config[64], amx_tiles[8][16][64];

static inline int amx_rows(int tile) { return REQUIRE(amx_config[0] == 1 && amx_config[48 + tile]), amx_config[48 + tile]; }
static inline int amx_bytes(int tile) { return amx_config[16 + 2 * tile] | amx_config[17 + 2 * tile] << 8; }

static inline void amx_configure(const void *config) {
    memcpy(amx_config, config, 64);
    for (int at = 1; at < 64; at++) REQUIRE(!amx_config[at] || (at >= 16 && at < 32) || (at >= 48 && at < 56));
    for (int tile = 0; tile < 8; tile++) REQUIRE(amx_rows(tile) <= 16 && amx_bytes(tile) <= 64);
}

static inline void amx_multiply(int c, int a, int b) {
    REQUIRE(c != a && c != b && a != b);
    REQUIRE(amx_rows(c) == amx_rows(a) && amx_bytes(c) == amx_bytes(b) && amx_bytes(a) == 4 * amx_rows(b));
    for (int row = 0; row < amx_rows(c); row++) {
        int32_t sums[16];
        memcpy(sums, amx_tiles[c][row], 64);
        for (int column = 0; column < amx_bytes(c) / 4; column++)
            for (int k = 0; k < amx_bytes(a); k++)
                sums[column] += (int8_t)amx_tiles[a][row][k] * amx_tiles[b][k / 4][4 * column + k % 4];
        memcpy(amx_tiles[c][row], sums, 64);
    }
    amx_products++;
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#define _tile_loadconfig amx_configure
#define _tile_release() memset(amx_config, 0, 64)
#define _tile_zero(tile) memset(amx_tiles[tile], 0, 64 * amx_rows(tile))
#define _tile_dpbsud amx_multiply
#define _tile_loadd(tile, base, stride)            \
    for (int row = 0; row < amx_rows(tile); row++) \
    memcpy(amx_tiles[tile][row], (const char *)(base) + row * (stride), amx_bytes(tile))
#define _tile_stored(tile, base, stride)           \
    for (int row = 0; row < amx_rows(tile); row++) \
    memcpy((char *)(base) + row * (stride), amx_tiles[tile][row], amx_bytes(tile))
