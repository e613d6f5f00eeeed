/* Round a weight for MatMulInt8 or MatMulInt4, while a graph is built. Their files have the layouts.
 *
 * Each lane works on an output of its own, so every vector width gives the same codes. */
#include "matmul.h"

enum { BLOCK = GROUP / 2, REFITS = 3 };

typedef struct {
    const float *weight;    /* [outputs, inputs] */
    const float *by_column; /* [inputs] */
    uint8_t *codes;
    uint16_t *scales;
    int64_t outputs, inputs;
} Rounding;

/* One group of the outputs from `first` on, scaled by column, and with the rotation that undoes that of x. */
static void load_rotated(const Rounding *rounding, int64_t first, int64_t group, Floats *v) {
    const int64_t lanes = MIN(LANES, rounding->outputs - first), count = MIN(GROUP, rounding->inputs - group * GROUP);
    if (lanes < LANES || count < GROUP) memset(v, 0, GROUP * sizeof *v);
    for (int lane = 0; lane < lanes; lane++) {
        const float *row = rounding->weight + (first + lane) * rounding->inputs + group * GROUP;
        UNROLL for (int input = 0; input < count; input++) ((float *)v)[input * LANES + lane] = row[input];
    }
    for (int input = 0; input < count; input++)
        v[input] *= rounding->by_column[group * GROUP + input] * (SIGNS >> input & 1 ? -1.0f / GROUP : 1.0f / GROUP);
    UNROLL for (int step = 1; step < GROUP; step *= 2) {
        for (int pair = 0; pair < GROUP / 2; pair++) {
            const int at = pair / step * 2 * step + pair % step;
            const Floats low = v[at], high = v[at + step];
            v[at] = low + high, v[at + step] = low - high;
        }
    }
}

/* Where a group's word lies, of the `words` that each output has. */
INLINE Ints *word_at(const Rounding *rounding, int64_t first, int64_t group, int word, int words) {
    const int64_t groups = divided_up(rounding->inputs, GROUP), panels = divided_up(rounding->outputs, PANEL);
    const int64_t groups_before = (word % STREAMS * panels + first / PANEL) * groups + group;
    const int64_t place = groups_before * words / STREAMS + word / STREAMS;
    return (Ints *)((int32_t *)rounding->codes + place * PANEL + first % PANEL);
}

/* Each group gets the finest symmetric grid on which its codes and runs are within their bounds. */
__attribute__((visibility("default"))) void quantize_int8(const Rounding *rounding, int64_t start, int64_t stop) {
    const int64_t groups = divided_up(rounding->inputs, GROUP);
    for (int64_t first = start * PANEL; first < stop * PANEL; first += LANES) {
        for (int64_t group = 0; group < groups; group++) {
            Floats v[GROUP], largest = {0}, runs[4] = {0};
            load_rotated(rounding, first, group, v);
            for (int input = 0; input < BLOCK; input += 4) {
                UNROLL for (int each = 0; each < 8; each++) {
                    const Floats weight = v[each / 4 * BLOCK + input + each % 4];
                    largest = larger(largest, magnitude(weight));
                    runs[each / 2] += weight * weight;
                }
            }
            Floats longest = larger(larger(runs[0], runs[1]), larger(runs[2], runs[3]));
            for (int lane = 0; lane < LANES; lane++) longest[lane] = __builtin_sqrtf(longest[lane]);
            const Floats step = larger(splat(1e-30f), larger(largest / (float)MAX_CODE, longest / (float)MAX_LENGTH));
            const Ints scale = ((Ints)step + 0xFFFF) >> 16; /* Rounded up to bfloat16, so that the bounds hold. */
            for (int lane = 0; lane < LANES; lane++)
                rounding->scales[(first / PANEL * groups + group) * PANEL + first % PANEL + lane] = scale[lane];
            for (int quad = 0; quad < GROUP / 4; quad++) {
                Ints word = {0};
                UNROLL for (int byte = 0; byte < 4; byte++)
                    word |= (rounded(v[4 * quad + byte] / (Floats)(scale << 16)) + 128) << 8 * byte;
                *word_at(rounding, first, group, quad, GROUP / 4) = word;
            }
        }
    }
}

typedef struct {
    Floats step, minimum;
} Grid;

INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }

INLINE Ints rounded_within(float low, float high, Floats x) {
    return rounded(smaller(splat(high), larger(splat(low), x)));
}

INLINE Ints nibble(Floats weight, Grid grid) {
    return rounded_within(0, 15, (weight - grid.minimum) * (1 / larger(grid.step, splat(1e-30f))));
}

/* Rounding takes turns with a least-squares line. */
static Grid fit_grid(const Floats *block) {
    Floats lowest = block[0], highest = block[0], mean = {0};
    for (int input = 0; input < BLOCK; input++)
        lowest = smaller(lowest, block[input]), highest = larger(highest, block[input]), mean += block[input];
    mean /= (float)BLOCK;
    Grid grid = {(highest - lowest) / 15, lowest};
    for (int turn = 0; turn < REFITS; turn++) {
        Floats sum = {0}, squares = {0}, covariance = {0};
        for (int input = 0; input < BLOCK; input++) {
            const Floats code = as_floats(nibble(block[input], grid));
            sum += code, squares += code * code, covariance += code * (block[input] - mean);
        }
        grid.step = covariance / larger(squares - sum * sum / (float)BLOCK, splat(1e-30f));
        grid.minimum = mean - grid.step * sum / (float)BLOCK;
    }
    return grid;
}

/* Store the float16 of which `largest` is `most`, and return it. */
INLINE Floats store_unit(uint16_t *at, Floats largest, float most) {
    store_halves(at, larger(largest / most, splat(0x1p-24f)));
    return load_halves(at);
}

/* The superblocks must be zeros at first. */
__attribute__((visibility("default"))) void quantize_int4(const Rounding *rounding, int64_t start, int64_t stop) {
    const int64_t groups = divided_up(rounding->inputs, GROUP), supers = divided_up(groups, SUPER_GROUPS);
    for (int64_t first = start * PANEL; first < stop * PANEL; first += LANES) {
        for (int64_t group = 0; group < groups; group += SUPER_GROUPS) {
            Superblock *super = (Superblock *)rounding->scales + first / PANEL * supers + group / SUPER_GROUPS;
            const int blocks = 2 * MIN(SUPER_GROUPS, groups - group), column = first % PANEL;
            Floats v[2 * SUPER_GROUPS][BLOCK];
            Grid grids[2 * SUPER_GROUPS], largest = {0};
            for (int block = 0; block < blocks; block++) {
                if (block % 2 == 0) load_rotated(rounding, first, group + block / 2, (Floats *)(v + block));
                grids[block] = fit_grid(v[block]);
                largest.step = larger(largest.step, grids[block].step);
                largest.minimum = larger(largest.minimum, magnitude(grids[block].minimum));
            }
            const Grid unit = {store_unit(super->scale_units + column, largest.step, UINT8_MAX),
                               store_unit(super->minimum_units + column, largest.minimum, INT8_MAX)};
            for (int block = 0; block < blocks; block++) {
                const Ints steps = rounded_within(0, UINT8_MAX, grids[block].step / unit.step);
                const Ints lows = rounded_within(-INT8_MAX, INT8_MAX, grids[block].minimum / unit.minimum);
                for (int lane = 0; lane < LANES; lane++) {
                    super->blocks[block].scales[column + lane] = steps[lane];
                    super->blocks[block].minimums[column + lane] = lows[lane];
                }
                const Grid stored = {as_floats(steps) * unit.step, as_floats(lows) * unit.minimum};
                for (int pair = 0; pair < BLOCK / 8; pair++) {
                    Ints word = {0};
                    UNROLL for (int each = 0; each < 8; each++)
                        word |= nibble(v[block][8 * pair + each], stored) << (each % 4 * 8 + each / 4 * 4);
                    *word_at(rounding, first, group + block / 2, block % 2 * BLOCK / 8 + pair, GROUP / 8) = word;
                }
            }
        }
    }
}
