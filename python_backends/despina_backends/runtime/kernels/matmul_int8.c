/* MatMulInt8: a weight is its code less 128, times its group's scale.
 *
 *   codes    uint8  [STREAMS, panels, groups, bytes]   a quad of every column, then the next, dealt out in turn
 *   scales   bfloat [panels, groups, PANEL]
 *
 * matmul.h has the other inputs. */
#include "matmul.h"

enum { AMX_ROWS = 4 * TILE }; /* Fewer do not repay the copy of the panel that AMX needs. */

/* Add one group's share to `count` rows and two vectors of columns. */
INLINE void add_group(const int count, const int fetches, const Block *block, int first, const uint8_t *codes,
                      int64_t stream_bytes, const uint16_t *scales, float (*totals)[PANEL], int column) {
    Ints sums[TILE][2], wide[TILE][2] = {0};
    UNROLL for (int span = 0; span < SPANS; span++) {
        UNROLL for (int row = 0; row < count; row++)
            sums[row][0] = sums[row][1] = (Ints){0} + block->rows[first + row].starts[span];
        UNROLL for (int quad = span * SPAN; quad < (span + 1) * SPAN; quad++) {
            const uint8_t *at = codes + quad % STREAMS * stream_bytes + (quad / STREAMS * PANEL + column) * 4;
            UNROLL for (int line = 0; fetches && line < LANES / 8; line++) prefetch(at + PREFETCH_BYTES + line * 64);
            __asm__ volatile("" ::: "memory"); /* Or the compiler loads every quad early, and spills them. */
            Ints left = ((const Ints *)at)[0], right = ((const Ints *)at)[1];
            UNROLL for (int row = 0; row < count; row++) {
                sums[row][0] = add_quads(sums[row][0], left, block->quads[first + row][quad]);
                sums[row][1] = add_quads(sums[row][1], right, block->quads[first + row][quad]);
            }
        }
        UNROLL for (int row = 0; row < count; row++) {
            UNROLL for (int side = 0; side < 2; side++) wide[row][side] += widened(sums[row][side]);
        }
    }
    UNROLL for (int side = 0; side < 2; side++) {
        Floats scale = load_bfloats(scales + column + side * LANES);
        UNROLL for (int row = 0; row < count; row++) {
            Floats *total = (Floats *)&totals[first + row][column] + side;
            Floats sum = __builtin_convertvector(wide[row][side], Floats);
            *total = multiply_add(sum, scale * block->rows[first + row].scale, *total);
        }
    }
}

INLINE void multiply_tile(const int count, const int streams, const Product *product, int64_t panel, int64_t tile) {
    enum { AT_ONCE = LANES / 2 }; /* Rows: 256-bit code has half the registers. */
    float totals[TILE][PANEL] __attribute__((aligned(64)));
    memset(totals, 0, count * sizeof *totals);
    const int64_t stream_bytes = product->stream_bytes, tiles = product->rows / TILE;
    for (int64_t group = 0; group < product->groups; group++) {
        const Block *block = product->blocks + tile * product->groups + group;
        const uint8_t *codes = product->codes + (panel * product->groups + group) * (GROUP * PANEL / STREAMS);
        const uint16_t *scales = product->scales + (panel * product->groups + group) * PANEL;
        if (!streams) prefetch_part(product, codes, GROUP * PANEL, tile, tiles);
        if (streams || !tile) prefetch(scales + product->groups * PANEL);
        for (int column = 0; column < PANEL; column += 2 * LANES) {
            add_group(MIN(count, AT_ONCE), streams, block, 0, codes, stream_bytes, scales, totals, column);
            if (count > AT_ONCE)
                add_group(count - AT_ONCE, 0, block, AT_ONCE, codes, stream_bytes, scales, totals, column);
        }
    }
    store_totals(count, product, panel, tile, totals);
}

DEFINE_PANEL_TASK(multiply_panel, multiply_tile)

void multiply_int8_panel(void *product, size_t panel) { multiply_panel(product, panel); }

void multiply_int8_panel_by_either(void *product, size_t panel) {
#ifdef __AMX_INT8__
    if (((Product *)product)->rows >= AMX_ROWS && has_amx()) return multiply_int8_panel_amx(product, panel);
#endif
    multiply_panel(product, panel);
}

MATMULS("Int8", rotate_and_round, multiply_int8_panel_by_either)
