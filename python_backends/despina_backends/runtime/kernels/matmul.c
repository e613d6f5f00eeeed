/* Round a matmul's x to 8 bits, and deal out its panels. matmul.h has the scheme. */
#include "matmul.h"

INLINE Floats negated_where(Ints bit, Floats x) { return (Floats)((Ints)x ^ (bit << 31)); }

/* Flip the signs that SIGNS names, and apply the Walsh-Hadamard transform, unscaled. */
INLINE void rotate(Floats *v) {
    const Ints lanes = lane_numbers();
    UNROLL for (int part = 0; part < GROUP / LANES; part++) {
        v[part] = negated_where(((Ints){0} + (int32_t)(SIGNS >> part * LANES & 0xFFFF)) >> lanes, v[part]);
        UNROLL for (int level = 0; 1 << level < LANES; level++)
            v[part] = __builtin_shuffle(v[part], lanes ^ (1 << level)) + negated_where(lanes >> level, v[part]);
    }
    UNROLL for (int step = 1; step < GROUP / LANES; step *= 2) {
        UNROLL for (int part = 0; part < GROUP / LANES; part++) {
            if (part & step) continue;
            Floats low = v[part], high = v[part + step];
            v[part] = low + high, v[part + step] = low - high;
        }
    }
}

/* The size of a step: the smallest at which every input, every pair's sum and every run is within its bound. */
INLINE float step_size(const Floats *v) {
    enum { HALF = GROUP / LANES / 2 };
    const Ints lanes = lane_numbers();
    Floats largest = splat(1e-30f), longest = {0};
    UNROLL for (int part = 0; part < GROUP / LANES; part++) {
        Floats pairs = v[part] + __builtin_shuffle(v[part], lanes ^ 1);
        largest = larger(largest, larger(magnitude(v[part]), magnitude(pairs)));
    }
    largest = largest_lane(largest);
    /* Scaled, so that squares neither overflow nor vanish; and added in one order at every width. */
    float unit = 1 / largest[0];
    UNROLL for (int half = 0; half < 2; half++) {
        Floats squares[HALF];
        UNROLL for (int part = 0; part < HALF; part++) {
            squares[part] = v[half * HALF + part] * unit;
            squares[part] *= squares[part];
        }
        UNROLL for (int step = HALF / 2; step; step /= 2) {
            UNROLL for (int part = 0; part < step; part++) squares[part] += squares[part + step];
        }
        SUM_OVER_QUADS(squares[0]);
        longest = larger(longest, squares[0] + __builtin_shuffle(squares[0], lanes ^ 1));
    }
    return largest[0] * MAX(1.0f / MAX_CODE, __builtin_sqrtf(MAX(longest[0], longest[2])) / MAX_LENGTH);
}

static inline void round_group(const Product *product, const float *x, int64_t group, Block *block, int row) {
    enum { PARTS = GROUP / LANES };
    Floats v[PARTS];
    memcpy(v, x, sizeof v);
    const Floats *factors = (const Floats *)product->factors;
    UNROLL for (int part = 0; part < PARTS; part++) v[part] *= factors[group * PARTS + part];
    rotate(v);
    float steps = 1 / (block->rows[row].scale = step_size(v));
    int32_t firsts[2], lasts[2]; /* The sums of each half's two runs. */
    UNROLL for (int half = 0; half < 2; half++) {
        Ints sum = {0};
        UNROLL for (int part = half * PARTS / 2; part < (half + 1) * PARTS / 2; part++) {
            Ints codes = rounded(v[part] * steps);
            store_quads(block->quads[row] + part * LANES / 4, codes);
            sum += codes;
        }
        SUM_OVER_QUADS(sum);
        firsts[half] = sum[0] + sum[1], lasts[half] = sum[2] + sum[3];
        block->rows[row].sums[half] = firsts[half] + lasts[half];
    }
    if (SPANS == 1) firsts[0] += firsts[1], lasts[0] += lasts[1];
    UNROLL for (int span = 0; span < SPANS; span++)
        block->rows[row].starts[span] = joined(-128 * firsts[span], -128 * lasts[span]);
}

void rotate_and_round(void *product, size_t tile) { round_groups(round_group, product, tile); }

Product read_product(const Call *call, int64_t rows, int64_t inputs) {
    Tensor codes = input(call, 1);
    int64_t outputs = *(int32_t *)input(call, 3).data;
    return (Product){
        .x = input(call, 0).data,
        .factors = input(call, 4).data,
        .codes = codes.data,
        .scales = input(call, 2).data,
        .rows = rows,
        .inputs = inputs,
        .outputs = outputs,
        .panels = divided_up(outputs, PANEL),
        .groups = divided_up(inputs, GROUP),
        .stream_bytes = codes.shape[2],
    };
}

int multiply(Call *call, Kernel kernel) {
    Tensor x = input(call, 0);
    Product product = read_product(call, x.shape[0], x.shape[1]);
    product.y = output(call, 0, product.rows, product.outputs);
    if (!product.rows) return 1;
    size_t tiles = divided_up(product.rows, TILE);
    product.blocks = scratch(OF_CALL, tiles * product.groups * sizeof(Block));
    if (!product.y || !product.blocks) return 0;
    in_parallel(call, kernel.round_tile, &product, tiles);
    in_parallel(call, kernel.multiply_panel, &product, product.panels);
    return !product.has_failed;
}
