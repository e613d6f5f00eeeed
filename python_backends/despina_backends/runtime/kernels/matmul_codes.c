/* MatMulCodes: a quantized checkpoint's own codes. A weight is its code's level, times a scale, plus a minimum.
 *
 *   codes   [panels * halves, bits, PANEL] words, with the halves dealt out to the streams in turn
 *   scales  a `Form`, and then for each panel and each SUPER inputs, the scales and then the minimums
 *
 * A half is 32 inputs, and `load_levels` shows where its bits lie. matmul.h has the other inputs; `factors` is empty.
 *
 * The weights were not rotated, so x is not, and each half of it has a scale of its own against outliers. Levels are
 * unsigned, so AVX2's sums of 16 bits are exact if that scale bounds the positive inputs in each, and the negative. */
#include "matmul.h"

enum { HALF = GROUP / 2, SUPER = 256, VECTORS = PANEL / LANES };
/* Above this level only one pair of products fits in 16 bits. Below it, those of a whole block do. */
enum { MAX_NARROW_LEVEL = 63 };
/* A pass's totals stay in the first cache. From UNPACKING_ROWS on, it pays to unpack a half once for all rows. */
enum { ROWS_IN_PASS = 16 * TILE, UNPACKING_ROWS = 3 * TILE };

/* How scales or minimums are stored. COUNTS are signed bytes after a float16 unit. STEPS are bytes, of scales. */
typedef enum { ABSENT, COUNTS, STEPS, EXPONENTS, HALVES, BFLOATS, FLOATS } Storage;

typedef struct {
    uint8_t levels[16];
    int32_t bits, has_levels, max_level, block_size; /* These are the same in every expert. */
    Storage scales, minimums;
    int32_t super_bytes;
    float offset; /* So many scales are added to each minimum. */
    int32_t padding[4];
} Form;

/* What the inner loops are compiled for. */
typedef struct {
    int bits, has_levels, is_wide, blocks_in_half;
} Layout;

typedef struct {
    Floats scales[VECTORS], minimums[VECTORS];
} Grid;

typedef float Totals[PANEL];

/* The larger of the sums of the positive and of the negative inputs, over those that meet in 16 bits. */
INLINE Floats heaviest_run(const Floats *v, const Form *form) {
    enum { PARTS = 16 / LANES };
    const Ints partners = lane_numbers() ^ 1;
    Floats heaviest = {0};
    UNROLL for (int sign = -1; sign < 2; sign += 2) {
        Floats runs[2] = {0};
        UNROLL for (int part = 0; part < 2 * PARTS; part++) {
            Floats pairs = larger(v[part] * (float)sign, splat(0));
            pairs += __builtin_shuffle(pairs, partners);
            heaviest = larger(heaviest, pairs);
            runs[part / PARTS] += pairs;
        }
        if (form->max_level > MAX_NARROW_LEVEL) continue;
        UNROLL for (int run = 0; run < 2; run++) SUM_OVER_QUADS(runs[run]);
        if (form->block_size >= HALF) runs[0] += runs[1];
        heaviest = larger(heaviest, larger(runs[0], runs[1]));
    }
    return heaviest;
}

static inline void round_group(const Product *product, const float *x, int64_t group, Block *block, int row) {
    enum { PARTS = HALF / LANES };
    const Form *form = (const Form *)product->scales;
    /* Rounding may add a half to each input of a run. */
    const int run_inputs = form->max_level > MAX_NARROW_LEVEL ? 2 : MIN(form->block_size, HALF) / 2;
    const float run_weight = (float)MAX_CODE / (INT16_MAX / form->max_level - run_inputs / 2);
    UNROLL for (int half = 0; half < 2; half++) {
        const Floats *v = (const Floats *)x + half * PARTS;
        Floats largest = larger(splat(1e-30f), heaviest_run(v, form) * run_weight);
        UNROLL for (int part = 0; part < PARTS; part++) largest = larger(largest, magnitude(v[part]));
        const float step = largest_lane(largest)[0] * (1.0f / MAX_CODE), steps = 1 / step;
        Floats sums[PARTS];
        UNROLL for (int part = 0; part < PARTS; part++) {
            Ints codes = rounded(v[part] * steps);
            store_quads(block->quads[row] + (half * PARTS + part) * LANES / 4, codes);
            sums[part] = __builtin_convertvector(codes, Floats);
        }
        const float first = sum_of_sixteen(sums), last = sum_of_sixteen(sums + PARTS / 2);
        block->rows[row].halves[half].scale = step;
        block->rows[row].halves[half].sums[0] = form->block_size < HALF ? first : first + last;
        block->rows[row].halves[half].sums[1] = last;
    }
}

static void round_tile(void *product, size_t tile) { round_groups(round_group, product, tile); }

/* Read a superblock's scales, or after them its minimums. Returns where they end. */
INLINE const uint8_t *read_numbers(const Storage storage, const int are_minimums, const Form *form, const uint8_t *at,
                                   int count, Grid *grids) {
    const int bytes = (int[]){[COUNTS] = 1, [STEPS] = 1, [EXPONENTS] = 1, [HALVES] = 2, [BFLOATS] = 2, 4}[storage];
    const Floats offset = splat(form->offset);
    Floats units[VECTORS];
    UNROLL for (int vector = 0; storage == COUNTS && vector < VECTORS; vector++, at += 2 * LANES)
        units[vector] = load_halves((const uint16_t *)at);
    for (Grid *grid = grids; grid < grids + count; grid++) {
        UNROLL for (int vector = 0; vector < VECTORS; vector++, at += bytes * LANES) {
            Floats number;
            switch (storage) {
                case ABSENT: break;
                case COUNTS: number = load_signed((const int8_t *)at) * units[vector]; break;
                case STEPS: number = load_unsigned(at) * grid->scales[vector]; break;
                case EXPONENTS: number = (Floats)(load_bytes(at) << 23); break;
                case HALVES: number = load_halves((const uint16_t *)at); break;
                case BFLOATS: number = load_bfloats((const uint16_t *)at); break;
                case FLOATS: number = *(const Floats *)at; break;
            }
            if (!are_minimums)
                grid->scales[vector] = number;
            else if (storage == ABSENT)
                grid->minimums[vector] = offset * grid->scales[vector];
            else
                grid->minimums[vector] = multiply_add(offset, grid->scales[vector], number);
        }
    }
    return at;
}

static __attribute__((noinline)) void read_grids(const Form *form, const uint8_t *at, int count, Grid *grids) {
    for (int line = 0; line < form->super_bytes; line += 64) prefetch(at + PREFETCH_BYTES + line);
#define READ(storage, are_minimums) \
    case storage: at = read_numbers(storage, are_minimums, form, at, count, grids); break
    switch (form->scales) {
        READ(COUNTS, 0); READ(EXPONENTS, 0); READ(HALVES, 0); READ(BFLOATS, 0); default: READ(FLOATS, 0);
    }
    switch (form->minimums) {
        READ(ABSENT, 1); READ(COUNTS, 1); READ(STEPS, 1); READ(HALVES, 1); READ(BFLOATS, 1); default: READ(FLOATS, 1);
    }
}

/* One quad of a vector of columns, a level in each byte. `words` is that vector's first. */
INLINE Ints load_levels(const Layout layout, const Form *form, const Ints *words, const int quad) {
    if (layout.bits == 8) return words[quad * VECTORS];
    if (layout.bits == 6) { /* Three words hold a quad each, and in their top bits a fourth. */
        const Ints *three = words + quad / 4 * 3 * VECTORS;
        if (quad % 4 < 3) return three[quad % 4 * VECTORS] & 0x3F3F3F3F;
        return (three[0] >> 6 & 0x03030303) | (three[VECTORS] >> 4 & 0x0C0C0C0C) |
               (three[2 * VECTORS] >> 2 & 0x30303030);
    }
    Ints codes = words[quad / 2 * VECTORS] >> quad % 2 * 4 & 0x0F0F0F0F;
    if (layout.bits == 5) codes |= words[4 * VECTORS] >> MAX(quad - 4, 0) << MAX(4 - quad, 0) & 0x10101010;
    return layout.has_levels ? looked_up(form->levels, codes) : codes;
}

/* One half of x, from some row of a tile on. */
typedef struct {
    const int32_t *quads;
    const HalfScale *scales;
} Rows;

INLINE Rows rows_of(const Block *block, size_t half) {
    return (Rows){block->quads[0] + half * HALF / 4, block->rows[0].halves + half};
}

/* Add a half's share to `count` rows. */
INLINE void add_half(const Layout layout, const int count, const Form *form, const Ints *words, const Grid *grids,
                     Rows x, Totals *totals) {
    /* As many vectors of columns at once as leave registers for the codes. */
    const int width = count * VECTORS <= 4 ? VECTORS : 2, quads = HALF / 4 / layout.blocks_in_half;
    for (size_t vector = 0; vector < VECTORS; vector += width) {
        /* Or the compiler keeps a pointer for each row, and spends longer on those than on the sums. */
        __asm__("" : "+r"(x.quads), "+r"(x.scales), "+r"(totals));
        UNROLL for (int block = 0; block < layout.blocks_in_half; block++) {
            Ints sums[TILE][VECTORS] = {0};
            UNROLL for (int quad = block * quads; quad < (block + 1) * quads; quad++) {
                __asm__ volatile("" ::: "memory"); /* Or it loads every quad early, and spills them. */
                Ints levels[VECTORS];
                UNROLL for (int side = 0; side < width; side++)
                    levels[side] = load_levels(layout, form, words + vector + side, quad);
                UNROLL for (int row = 0; row < count; row++) {
                    const int32_t inputs = x.quads[row * GROUP / 4 + quad];
                    UNROLL for (int side = 0; side < width; side++)
                        sums[row][side] = layout.is_wide ? add_quads_widely(sums[row][side], levels[side], inputs)
                                                         : add_quads(sums[row][side], levels[side], inputs);
                }
            }
            UNROLL for (int side = 0; side < width; side++) {
                const Floats scale = grids[block].scales[vector + side], minimum = grids[block].minimums[vector + side];
                UNROLL for (int row = 0; row < count; row++) {
                    Floats *total = (Floats *)totals[row] + vector + side;
                    Ints whole = layout.is_wide ? sums[row][side] : widened(sums[row][side]);
                    Floats sum = __builtin_convertvector(whole, Floats) * scale;
                    sum = multiply_add(splat(x.scales[2 * row].sums[block]), minimum, sum);
                    *total = multiply_add(sum, splat(x.scales[2 * row].scale), *total);
                }
            }
        }
    }
}

/* The same for any number of rows. `block` is in the first tile. */
INLINE void add_half_to_rows(const Layout layout, const Form *form, const Ints *words, const Grid *grids,
                             const Block *block, int64_t groups, size_t half, int rows, Totals *totals) {
    enum { AT_ONCE = LANES / 2 }; /* 256-bit code has half the registers. */
    for (; rows > 0; rows -= TILE, block += groups) {
        Rows x = rows_of(block, half);
        int left = MIN(rows, TILE);
#define ADD_ROWS(count)                                                 \
    for (; count <= AT_ONCE && left >= count; left -= count) {          \
        add_half(layout, count, form, words, grids, x, totals);         \
        x.quads += count * GROUP / 4, x.scales += count * 2, totals += count; \
    }
        ADD_ROWS(8) ADD_ROWS(4) ADD_ROWS(2) ADD_ROWS(1)
    }
}

/* From levels in bytes. Every layout shares these four copies. */
static __attribute__((noinline, noclone)) void add_bytes(int is_wide, int blocks_in_half, const Ints *levels,
                                                         const Grid *grids, const Block *block, int64_t groups,
                                                         size_t half, int rows, Totals *totals) {
#define ADD_BYTES(wide, blocks)                      \
    if (is_wide == wide && blocks_in_half == blocks) \
        add_half_to_rows((Layout){8, 0, wide, blocks}, NULL, levels, grids, block, groups, half, rows, totals);
    ADD_BYTES(0, 1) ADD_BYTES(0, 2) ADD_BYTES(1, 1) ADD_BYTES(1, 2)
}

/* Add a whole panel to `rows` rows. A layout that is not `is_common` has no inner loops of its own. */
INLINE void add_panel(const Layout layout, const int is_common, const Product *product, int64_t panel,
                      const Block *blocks, int rows, Totals *totals) {
    const Form *form = (const Form *)product->scales;
    const size_t halves = divided_up(product->inputs, HALF), half_bytes = layout.bits * PANEL * 4;
    const size_t stream_bytes = product->stream_bytes, block_shift = __builtin_ctz(form->block_size);
    const uint8_t *super = (const uint8_t *)(form + 1) + panel * divided_up(product->inputs, SUPER) * form->super_bytes;
    _Alignas(64) Grid grids[SUPER / 16];
    _Alignas(64) Ints levels[HALF / 4 * VECTORS];
    for (size_t half = 0, dealt = panel * halves; half < halves; half++, dealt++) {
        if (half * HALF % SUPER == 0) read_grids(form, super, SUPER >> block_shift, grids), super += form->super_bytes;
        /* Memory is fastest when asked for a little of each stream in turn. */
        const uint8_t *ahead = product->codes + dealt * (half_bytes / STREAMS) + half_bytes + PREFETCH_BYTES;
        UNROLL for (int line = 0; line < half_bytes / STREAMS; line += 64) {
            UNROLL for (int stream = 0; stream < STREAMS; stream++) prefetch(ahead + stream * stream_bytes + line);
        }
        const Ints *words = (void *)(product->codes + dealt % STREAMS * stream_bytes + dealt / STREAMS * half_bytes);
        const Grid *grid = grids + (half * HALF % SUPER >> block_shift);
        const Block *block = blocks + half / 2;
        if (is_common && rows == 1) {
            add_half(layout, 1, form, words, grid, rows_of(block, half % 2), totals);
        } else if (is_common && layout.bits < 8 && rows < UNPACKING_ROWS) {
            add_half_to_rows(layout, form, words, grid, block, product->groups, half % 2, rows, totals);
        } else {
            for (int vector = 0; layout.bits < 8 && vector < VECTORS; vector++) {
                UNROLL for (int quad = 0; quad < HALF / 4; quad++)
                    levels[quad * VECTORS + vector] = load_levels(layout, form, words + vector, quad);
            }
            add_bytes(layout.is_wide, layout.blocks_in_half, layout.bits < 8 ? levels : words, grid, block,
                      product->groups, half % 2, rows, totals);
        }
    }
}

static void multiply_panel(void *shared, size_t panel) {
    const Product *product = shared;
    const Form *form = (const Form *)product->scales;
    const int is_wide = form->max_level > MAX_NARROW_LEVEL;
    const Layout layout = {form->bits, form->has_levels, is_wide, 1 + (form->block_size < HALF)};
    for (int64_t first = 0; first < product->rows; first += ROWS_IN_PASS) {
        const Block *blocks = product->blocks + first / TILE * product->groups;
        const int rows = MIN(ROWS_IN_PASS, product->rows - first);
        _Alignas(64) Totals totals[ROWS_IN_PASS];
        memset(totals, 0, rows * sizeof *totals);
#define COMMON(...)                                               \
    if (!memcmp(&layout, &(Layout){__VA_ARGS__}, sizeof layout)) \
        add_panel((Layout){__VA_ARGS__}, 1, product, panel, blocks, rows, totals);
        COMMON(4, 0, 0, 1)      /* Q4_K, Q4_0, GPTQ, AWQ */
        else COMMON(4, 0, 0, 2) /* Q3_K, Q2_K */
        else COMMON(4, 1, 0, 1) /* MXFP4 */
        else COMMON(4, 1, 1, 1) /* IQ4_XS, IQ4_NL */
        else COMMON(5, 0, 0, 1) /* Q5_K, Q5_0 */
        else COMMON(6, 0, 0, 2) /* Q6_K */
        else COMMON(8, 0, 1, 1) /* Q8_0 */
        else add_panel(layout, 0, product, panel, blocks, rows, totals);
        for (int row = 0; row < rows; row += TILE)
            store_totals(MIN(TILE, rows - row), product, panel, (first + row) / TILE, totals + row);
    }
}

MATMULS("Codes", round_tile, multiply_panel)
