/* What the matmuls share: y = x @ weight.T, with x rounded to 8 bits, and the weight's rows in panels of PANEL.
 *
 *   x        float  [rows, inputs]
 *   codes    uint8  [experts, STREAMS, bytes]   each kernel has its own layout; a plain matmul has one expert
 *   scales   uint16 [experts, words]            the same
 *   outputs  int32  []                          the last panel may be padded
 *   factors  float  [groups * GROUP]
 *
 * A row's result depends on no other row. The rest is about the weights that we round; matmul_codes.c has the others.
 *
 * Each input is multiplied by its factor, and each GROUP of them is rotated, as the weights were, which spreads an
 * outlier over its group. The group is then rounded with a scale of its own.
 *
 * AVX2 is fastest when it sums in 16 bits, so scales are chosen that make such sums exact. A run is the 16 inputs that
 * meet in one: the first or the last pair of every quad, in half a group. On both sides, no run is longer than 179 as
 * a vector, or 181 once rounded, and by Cauchy-Schwarz its sum is then at most 181 * 181 < 2^15. */
#pragma once

#include <string.h>

#include "runtime.h"
#include "vectors.h"

enum { GROUP = 64, PANEL = 32, TILE = 8, SPANS = GROUP / 4 / SPAN };
enum { MAX_CODE = 127, MAX_LENGTH = 179, SUPER_GROUPS = 4 };
static const uint64_t SIGNS = 0x9E3779B97F4A7C15; /* Those that the rotation flips. */
/* One core reads several streams faster than one, so a weight's codes are dealt out to this many. */
enum { STREAMS = 4, PREFETCH_BYTES = 1024 };

/* MatMulInt4's scales and minimums of 256 inputs, as whole numbers of each column's two float16 units. */
typedef struct {
    uint16_t scale_units[PANEL], minimum_units[PANEL];
    struct {
        uint8_t scales[PANEL];
        int8_t minimums[PANEL];
    } blocks[2 * SUPER_GROUPS];
} Superblock;

/* For a checkpoint's own codes, each half of a group is rounded alone. The sums are of its one or two blocks. */
typedef struct {
    float scale, sums[2];
} HalfScale;

/* One group of up to TILE rows of x. */
typedef struct {
    int32_t quads[TILE][GROUP / 4];
    union {
        struct {
            float scale;
            int32_t starts[SPANS]; /* 8-bit codes are stored plus 128, as the instructions want. These take it back. */
            float sums[2];         /* Of each half's codes, for a 4-bit block's minimum. */
        };
        HalfScale halves[2];
    } rows[TILE];
} Block;
_Static_assert(sizeof((Block *)0)->rows[0] == 2 * sizeof(HalfScale), "halves are read as one array");

typedef struct {
    const float *x, *factors;
    const uint8_t *codes;
    const uint16_t *scales;
    float *y;
    const int64_t *places; /* Of the rows in y, if they are not in order. */
    Block *blocks;         /* [tiles, groups] */
    int64_t rows, inputs, outputs, groups, panels, stream_bytes;
    int has_failed;
} Product;

/* The two tasks of a matmul. Each is given the product. */
typedef struct {
    void (*round_tile)(void *product, size_t tile);
    void (*multiply_panel)(void *product, size_t panel);
} Kernel;

/* Of the first expert, with no y and no blocks. */
Product read_product(const Call *call, int64_t rows, int64_t inputs);
int multiply(Call *call, Kernel kernel);
int multiply_experts(Call *call, Kernel kernel);

/* Registers a kernel's plain operator, and the one for experts. */
#define MATMULS(name, round_tile, multiply_panel)                                                        \
    static int plain(Call *call) { return multiply(call, (Kernel){round_tile, multiply_panel}); }        \
    static int mixed(Call *call) { return multiply_experts(call, (Kernel){round_tile, multiply_panel}); } \
    OPERATOR("MatMul" name, plain, 1, FLOAT, UINT8, UINT16, INT32, FLOAT)                                \
    OPERATOR("Experts" name, mixed, 1, FLOAT, UINT8, UINT16, INT32, FLOAT, INT64)

INLINE int64_t divided_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

/* Give each lane the sum of the lanes that are a multiple of four away. */
#define SUM_OVER_QUADS(x) \
    UNROLL for (int step = LANES / 2; step >= 4; step /= 2) x += __builtin_shuffle(x, lane_numbers() ^ step)

typedef void RoundGroup(const Product *product, const float *x, int64_t group, Block *block, int row);

INLINE void round_groups(RoundGroup *round_group, const Product *product, int64_t tile) {
    Block *blocks = product->blocks + tile * product->groups;
    int64_t count = MIN(TILE, product->rows - tile * TILE), whole = product->inputs / GROUP;
    for (int64_t group = 0; group < product->groups; group++) {
        for (int row = 0; row < count; row++) {
            const float *x = product->x + (tile * TILE + row) * product->inputs + group * GROUP;
            float padded[GROUP];
            if (group == whole)
                x = memcpy(memset(padded, 0, sizeof padded), x, product->inputs % GROUP * sizeof(float));
            round_group(product, x, group, blocks + group, row);
        }
    }
}

void rotate_and_round(void *product, size_t tile);

/* While a panel serves many tiles from the cache, each fetches its part of the next panel, a group at a time. */
INLINE void prefetch_part(const Product *product, const uint8_t *codes, int group_bytes, int64_t tile, int64_t tiles) {
    const uint8_t *next = codes + product->groups * group_bytes / STREAMS;
    for (int64_t line = tile; line < group_bytes / 64; line += tiles)
        prefetch(next + line % STREAMS * product->stream_bytes + line / STREAMS * 64);
}

INLINE void store_totals(int count, const Product *product, int64_t panel, int64_t tile, float (*totals)[PANEL]) {
    int64_t width = product->outputs - panel * PANEL;
    for (int row = 0; row < count; row++) {
        int64_t place = product->places ? product->places[tile * TILE + row] : tile * TILE + row;
        float *y = product->y + place * product->outputs + panel * PANEL;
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

/* The 8-bit matmul's two tasks for a panel, and the one that chooses between them. */
void multiply_int8_panel(void *product, size_t panel);
void multiply_int8_panel_amx(void *product, size_t panel);
void multiply_int8_panel_by_either(void *product, size_t panel);
/* Whether this process may use AMX, and it gives the same bits as the vector code. */
int has_amx(void);
