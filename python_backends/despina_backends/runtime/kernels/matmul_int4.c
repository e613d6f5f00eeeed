/* MatMulInt4: a weight is its code times its block's scale, plus its block's minimum. A block is half a group.
 *
 *   codes   uint8  [STREAMS, panels, groups, bytes]   two quads of every column, the first in the low nibbles
 *   scales  uint16 [panels, superblocks, words]       each a `Superblock`
 *
 * matmul.h has the other inputs. The blocks are those of GGUF's Q4_K, with wider scales. */
#include "matmul.h"

enum { GROUP_BYTES = GROUP * PANEL / 2, PAIRS_IN_BLOCK = GROUP / 16 };

/* Add one block's share to `count` rows and two vectors of columns. `index` is the block's, in its superblock. */
INLINE void add_block(const int count, const int fetches, const int half, const Block *x, int first,
                      const uint8_t *codes, int64_t stream_bytes, const Superblock *super, int index,
                      float (*totals)[PANEL], int column) {
    Ints sums[TILE][2] = {0};
    UNROLL for (int pair = half * PAIRS_IN_BLOCK; pair < (half + 1) * PAIRS_IN_BLOCK; pair++) {
        const uint8_t *at = codes + pair % STREAMS * stream_bytes + (pair / STREAMS * PANEL + column) * 4;
        UNROLL for (int line = 0; fetches && line < LANES / 8; line++) prefetch(at + PREFETCH_BYTES + line * 64);
        UNROLL for (int high = 0; high < 2; high++) {
            __asm__ volatile("" ::: "memory"); /* Or the compiler loads every quad early, and spills them. */
            Ints left = ((const Ints *)at)[0] >> 4 * high & 0x0F0F0F0F;
            Ints right = ((const Ints *)at)[1] >> 4 * high & 0x0F0F0F0F;
            UNROLL for (int row = 0; row < count; row++) {
                sums[row][0] = add_quads(sums[row][0], left, x->quads[first + row][2 * pair + high]);
                sums[row][1] = add_quads(sums[row][1], right, x->quads[first + row][2 * pair + high]);
            }
        }
    }
    UNROLL for (int side = 0; side < 2; side++) {
        const int at = column + side * LANES;
        Floats scale = load_unsigned(super->blocks[index].scales + at) * load_halves(super->scale_units + at);
        Floats minimum = load_signed(super->blocks[index].minimums + at) * load_halves(super->minimum_units + at);
        UNROLL for (int row = 0; row < count; row++) {
            Floats *total = (Floats *)&totals[first + row][at];
            Floats sum = __builtin_convertvector(widened(sums[row][side]), Floats) * scale;
            sum = multiply_add(splat(x->rows[first + row].sums[half]), minimum, sum);
            *total = multiply_add(sum, splat(x->rows[first + row].scale), *total);
        }
    }
}

INLINE void multiply_tile(const int count, const int streams, const Product *product, int64_t panel, int64_t tile) {
    enum { AT_ONCE = LANES / 2 }; /* Rows: 256-bit code has half the registers. */
    float totals[TILE][PANEL] __attribute__((aligned(64)));
    memset(totals, 0, count * sizeof *totals);
    const int64_t stream_bytes = product->stream_bytes, tiles = product->rows / TILE;
    const int64_t supers = (product->groups + SUPER_GROUPS - 1) / SUPER_GROUPS;
    for (int64_t group = 0; group < product->groups; group++) {
        const Block *x = product->blocks + tile * product->groups + group;
        const uint8_t *codes = product->codes + (panel * product->groups + group) * (GROUP_BYTES / STREAMS);
        const Superblock *super = (const Superblock *)product->scales + panel * supers + group / SUPER_GROUPS;
        if (!streams) prefetch_part(product, codes, GROUP_BYTES, tile, tiles);
        const char *ahead =
            (const char *)(super + (streams ? 2 : supers)) + group % SUPER_GROUPS * sizeof *super / SUPER_GROUPS;
        for (int line = 0; (streams || !tile) && line < 3; line++) prefetch(ahead + line * 64);
        for (int column = 0; column < PANEL; column += 2 * LANES) {
            UNROLL for (int half = 0; half < 2; half++) {
                const int index = group % SUPER_GROUPS * 2 + half;
                add_block(MIN(count, AT_ONCE), streams, half, x, 0, codes, stream_bytes, super, index, totals, column);
                if (count > AT_ONCE)
                    add_block(count - AT_ONCE, 0, half, x, AT_ONCE, codes, stream_bytes, super, index, totals, column);
            }
        }
    }
    store_totals(count, product, panel, tile, totals);
}

DEFINE_PANEL_TASK(multiply_panel, multiply_tile)

MATMULS("Int4", rotate_and_round, multiply_panel)
