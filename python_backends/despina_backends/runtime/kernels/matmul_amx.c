/* MatMulInt8 over many rows, on Intel's matrix unit. One instruction sums a group for TILE rows and 16 columns.
 * The sums are exact, and are scaled as the vector code does it, so the results have the same bits. */
#include "matmul.h"

#ifdef __AMX_INT8__

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { QUADS = GROUP / 4, TILES_AT_ONCE = 8 };

typedef int32_t Sums[TILE][PANEL];

/* Registers 0 and 1 hold a group of the panel. Two tiles of x take turns in 2 and 3, with their sums in 4 to 7. */
static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} SHAPES = {
    .palette = 1,
    .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
    .rows = {QUADS, QUADS, TILE, TILE, TILE, TILE, TILE, TILE},
};
_Static_assert(sizeof SHAPES == 64, "the instruction reads 64 bytes");

/* GCC does not know which memory these instructions read. */
#define FENCE __asm__ volatile("" ::: "memory")

#define SUM_TILE(x, left, right, block, sums)                 \
    do {                                                      \
        _tile_loadd(x, (block)->quads, sizeof *(block)->quads); \
        _tile_zero(left);                                     \
        _tile_zero(right);                                    \
        _tile_dpbsud(left, x, 0);                             \
        _tile_dpbsud(right, x, 1);                            \
        _tile_stored(left, (sums)[0], sizeof *(sums));        \
        _tile_stored(right, (sums)[0] + LANES, sizeof *(sums)); \
    } while (0)

/* A register is loaded with one stride, so the streams are joined again: [groups, QUADS, PANEL]. */
static void join_streams(const Product *product, int64_t panel, int32_t (*joined)[QUADS][PANEL]) {
    for (int64_t group = 0; group < product->groups; group++) {
        const uint8_t *codes = product->codes + (panel * product->groups + group) * (GROUP * PANEL / STREAMS);
        UNROLL for (int quad = 0; quad < QUADS; quad++)
            memcpy(joined[group][quad], codes + quad % STREAMS * product->stream_bytes + quad / STREAMS * PANEL * 4,
                   PANEL * 4);
    }
}

INLINE void add_sums(int count, const Block *block, const uint16_t *scales, Sums sums, float (*totals)[PANEL]) {
    UNROLL for (int side = 0; side < 2; side++) {
        Floats scale = load_bfloats(scales + side * LANES);
        for (int row = 0; row < count; row++) {
            Floats sum = __builtin_convertvector(((Ints *)sums[row])[side] + block->rows[row].starts[0], Floats);
            Floats *total = (Floats *)totals[row] + side;
            *total = multiply_add(sum, scale * block->rows[row].scale, *total);
        }
    }
}

/* A group's sums are scaled while the matrix unit makes the next group's. */
static void multiply_tiles(const Product *product, int64_t panel, int32_t (*weights)[QUADS][PANEL], int64_t first) {
    const int64_t groups = product->groups, rows = product->rows - first * TILE;
    const int64_t count = MIN(TILES_AT_ONCE, (rows + TILE - 1) / TILE);
    _Alignas(64) Sums sums[2][TILES_AT_ONCE];
    _Alignas(64) float totals[TILES_AT_ONCE][TILE][PANEL] = {0};
    for (int64_t group = 0; group <= groups; group++) {
        FENCE;
        if (group < groups) {
            _tile_loadd(0, weights[group][0], sizeof **weights);
            _tile_loadd(1, weights[group][0] + LANES, sizeof **weights);
        }
        for (int64_t tile = 0; tile < count; tile++) {
            const Block *block = product->blocks + (first + tile) * groups + group;
            if (group < groups && tile % 2 == 0) SUM_TILE(2, 4, 5, block, sums[group % 2][tile]);
            if (group < groups && tile % 2 == 1) SUM_TILE(3, 6, 7, block, sums[group % 2][tile]);
            if (!group) continue;
            const uint16_t *scales = product->scales + (panel * groups + group - 1) * PANEL;
            add_sums(MIN(TILE, rows - tile * TILE), block - 1, scales, sums[(group - 1) % 2][tile], totals[tile]);
        }
    }
    for (int64_t tile = 0; tile < count; tile++)
        store_totals(MIN(TILE, rows - tile * TILE), product, panel, first + tile, totals[tile]);
}

void multiply_int8_panel_amx(void *shared, size_t panel) {
    Product *product = shared;
    int32_t(*weights)[QUADS][PANEL] = scratch(OF_TASK, product->groups * sizeof *weights);
    if (!weights) {
        product->has_failed = 1;
        return;
    }
    join_streams(product, panel, weights);
    _tile_loadconfig(&SHAPES);
    for (int64_t first = 0; first * TILE < product->rows; first += TILES_AT_ONCE)
        multiply_tiles(product, panel, weights, first);
    _tile_release();
}

static int is_usable;

/* Linux must allow the registers first. Then both codes multiply some arbitrary numbers. */
static void try_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18, GROUPS = 3, ROWS = 2 * TILE + 3 };
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA)) return;
    Block blocks[3 * GROUPS] = {0};
    uint8_t codes[GROUPS * GROUP * PANEL];
    uint16_t scales[GROUPS * PANEL];
    float y[2][ROWS][PANEL];
    uint32_t state = 1;
    for (size_t i = 0; i < sizeof codes; i++) codes[i] = (state *= 747796405) >> 24;
    for (int i = 0; i < GROUPS * PANEL; i++) scales[i] = 0x3F80 + i;
    for (int i = 0; i < 3 * GROUPS * TILE; i++) {
        for (int quad = 0; quad < QUADS; quad++) blocks[i / TILE].quads[i % TILE][quad] = state *= 747796405;
        blocks[i / TILE].rows[i % TILE].scale = blocks[i / TILE].rows[i % TILE].starts[0] = i + 1;
    }
    Product product = {.codes = codes, .scales = scales, .y = *y[0], .blocks = blocks, .rows = ROWS, .outputs = PANEL,
                       .groups = GROUPS, .stream_bytes = sizeof codes / STREAMS};
    multiply_int8_panel(&product, 0);
    product.y = *y[1];
    multiply_int8_panel_amx(&product, 0);
    is_usable = !product.has_failed && !memcmp(y[0], y[1], sizeof *y);
}

__attribute__((visibility("default"))) int has_amx(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, try_amx);
    return is_usable;
}

#endif
