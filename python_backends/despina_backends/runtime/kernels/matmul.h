/* What the matmuls share: y = x @ weight.T, with x rounded to 8 bits, and the weight's rows in panels of PANEL.
 *
 *   x        float  [rows, inputs]
 *   codes and scales, which are each matmul's own
 *   outputs  int32  []                the last panel may be padded
 *   factors  float  [groups * GROUP]
 *
 * Each input is multiplied by its factor, and each GROUP of them is rotated, as the weights were, which spreads an
 * outlier over its group. With no factors neither is done, which suits codes that another tool has rounded. The group
 * is then rounded with a scale of its own. A row's result depends on no other row.
 *
 * AVX2 is fastest when it sums in 16 bits, so scales are chosen that make such sums exact. A run is the 16 inputs that
 * meet in one: the first or the last pair of every quad, in half a group. On both sides, no run is longer than 179 as
 * a vector, or 181 once rounded, and by Cauchy-Schwarz its sum is then at most 181 * 181 < 2^15. */
#pragma once

#include <string.h>

#include "runtime.h"
#include "vectors.h"

enum { GROUP = 64, PANEL = 32, TILE = 8, SPANS = GROUP / 4 / SPAN };
/* One core reads several streams faster than one, so a weight's codes are dealt out to this many. */
enum { STREAMS = 4, PREFETCH_BYTES = 1024 };

/* One group of up to TILE rows of x. */
typedef struct {
    int32_t quads[TILE][GROUP / 4];
    float scales[TILE];
    int32_t starts[TILE][SPANS]; /* 8-bit codes are stored plus 128, as the instructions want. These take it back. */
    float sums[TILE][2];         /* Of each half's codes, for a 4-bit block's minimum. */
} Block;

typedef struct {
    const float *x, *factors;
    const uint8_t *codes;
    const uint16_t *scales;
    float *y;
    Block *blocks; /* [tiles, groups] */
    int64_t rows, inputs, outputs, groups, panels, stream_bytes;
    int has_failed;
} Product;

Product read_product(const Call *call);
/* Rounds x, and gives each panel to the task. Returns 0 if memory ran out. */
int multiply(Call *call, Product *product, void (*multiply_panel)(void *product, size_t panel));

/* While a panel serves many tiles from the cache, each fetches its part of the next panel, a group at a time. */
INLINE void prefetch_part(const Product *product, const uint8_t *codes, int group_bytes, int64_t tile, int64_t tiles) {
    const uint8_t *next = codes + product->groups * group_bytes / STREAMS;
    for (int64_t line = tile; line < group_bytes / 64; line += tiles)
        prefetch(next + line % STREAMS * product->stream_bytes + line / STREAMS * 64);
}

INLINE void store_totals(int count, const Product *product, int64_t panel, int64_t tile, float (*totals)[PANEL]) {
    int64_t width = product->outputs - panel * PANEL;
    for (int row = 0; row < count; row++) {
        float *y = product->y + (tile * TILE + row) * product->outputs + panel * PANEL;
        if (width >= PANEL)
            memcpy(y, totals[row], sizeof *totals);
        else
            memcpy(y, totals[row], width * sizeof(float));
    }
}

/* Defines a panel's task from `multiply_tile`, of which there is a copy for each count of rows, so that it unrolls.
 * Its second argument says whether the weights stream from memory, and so must be fetched just ahead. */
#define DEFINE_PANEL_TASK(name, multiply_tile)                                           \
    static void name(void *shared, size_t panel) {                                       \
        const Product *product = shared;                                                 \
        for (int64_t tile = 0; tile * TILE < product->rows; tile++) {                    \
            switch (product->rows - tile * TILE) {                                       \
                case 1: multiply_tile(1, 1, product, panel, tile); break;                \
                case 2: multiply_tile(2, 1, product, panel, tile); break;                \
                case 3: multiply_tile(3, 1, product, panel, tile); break;                \
                case 4: multiply_tile(4, 1, product, panel, tile); break;                \
                case 5: multiply_tile(5, 1, product, panel, tile); break;                \
                case 6: multiply_tile(6, 1, product, panel, tile); break;                \
                case 7: multiply_tile(7, 1, product, panel, tile); break;                \
                default:                                                                 \
                    if (product->rows < 2 * TILE) multiply_tile(TILE, 1, product, panel, tile); \
                    else multiply_tile(TILE, 0, product, panel, tile);                   \
            }                                                                            \
        }                                                                                \
    }

/* The 8-bit matmul's two tasks for a panel. */
void multiply_int8_panel(void *product, size_t panel);
void multiply_int8_panel_amx(void *product, size_t panel);
/* Whether this process may use AMX, and it gives the same bits as the vector code. */
int has_amx(void);
