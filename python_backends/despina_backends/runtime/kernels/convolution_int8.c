/* ConvolutionInt8: a convolution along the rows, as MatMulInt8 on each row's taps side by side. With one tap it is a
 * linear layer. A row is rounded once, and its bytes are then copied to each window that it is in.
 *
 *   x         float [rows, channels]
 *   codes, scales, outputs, factors     of a matmul whose inputs are [taps, channels padded to whole groups];
 *                                       every tap has the same factors
 *   window    int32 [3]                 taps, dilation, and the rows of zeros on either side
 *   bias      float [outputs]
 *   residual  float [rows of y, outputs], which is added; or empty */
#include "matmul.h"

/* A stripe's windows stay in the cache while every panel meets them. */
enum { STRIPE_BYTES = 384 << 10, FEWEST_TILES = 4, MOST_TILES = 32 };

typedef struct {
    Product rounded, whole;
    const float *bias, *residual;
    int64_t taps, dilation, padding, stripe_rows, parts;
    int has_failed;
} Work;

static void gather_windows(const Work *work, const Product *stripe, int64_t first) {
    const int64_t groups = work->rounded.groups;
    for (int64_t row = 0; row < stripe->rows; row++) {
        for (int64_t tap = 0; tap < work->taps; tap++) {
            const int64_t source = first + row + tap * work->dilation - work->padding;
            static const Block zeros;
            const int is_inside = source >= 0 && source < work->rounded.rows, place = is_inside ? source % TILE : 0;
            const Block *from = is_inside ? work->rounded.blocks + source / TILE * groups : &zeros;
            Block *to = stripe->blocks + row / TILE * stripe->groups + tap * groups;
            for (int64_t group = 0; group < groups; group++, from += is_inside, to++) {
                memcpy(to->quads[row % TILE], from->quads[place], GROUP);
                to->rows[row % TILE] = from->rows[place];
            }
        }
    }
}

static void add_to_panel(const Work *work, const Product *stripe, int64_t first, int64_t panel) {
    const int64_t start = panel * PANEL, width = MIN(PANEL, stripe->outputs - start);
    const float *restrict bias = work->bias + start;
    for (int64_t row = first; row < first + stripe->rows; row++) {
        float *restrict y = work->whole.y + row * stripe->outputs + start;
        const float *restrict residual = work->residual ? work->residual + row * stripe->outputs + start : NULL;
        if (residual)
            for (int64_t i = 0; i < width; i++) y[i] += bias[i] + residual[i];
        else
            for (int64_t i = 0; i < width; i++) y[i] += bias[i];
    }
}

/* A task is one part of the panels, for one stripe of rows. */
static void convolve_stripe(void *shared, size_t task) {
    Work *work = shared;
    const int64_t first = task / work->parts * work->stripe_rows, part = task % work->parts;
    Product stripe = work->whole;
    stripe.rows = MIN(work->stripe_rows, stripe.rows - first);
    stripe.y += first * stripe.outputs;
    if (work->taps == 1 && !work->padding) {
        stripe.blocks = work->rounded.blocks + first / TILE * stripe.groups;
    } else if ((stripe.blocks = scratch(OF_STRIPE, work->stripe_rows / TILE * stripe.groups * sizeof(Block)))) {
        gather_windows(work, &stripe, first);
    } else {
        work->has_failed = 1;
        return;
    }
    for (int64_t panel = part * stripe.panels / work->parts; panel < (part + 1) * stripe.panels / work->parts; panel++) {
        multiply_int8_panel_by_either(&stripe, panel);
        add_to_panel(work, &stripe, first, panel);
    }
    if (stripe.has_failed) work->has_failed = 1;
}

static int convolution_int8(Call *call) {
    const Tensor x = input(call, 0), residual = input(call, 7);
    const int32_t *window = input(call, 5).data;
    Work work = {
        .rounded = read_product(call, x.shape[0], x.shape[1]),
        .bias = input(call, 6).data,
        .residual = residual.shape[0] ? residual.data : NULL,
        .taps = window[0],
        .dilation = window[1],
        .padding = window[2],
    };
    const int64_t rows = MAX(0, x.shape[0] + 2 * work.padding - (work.taps - 1) * work.dilation);
    work.whole = read_product(call, rows, work.taps * work.rounded.groups * GROUP);
    work.whole.y = output(call, 0, rows, work.whole.outputs);
    if (!rows) return 1;
    const int64_t source_tiles = divided_up(x.shape[0], TILE), tiles = divided_up(rows, TILE);
    work.rounded.blocks = scratch(OF_CALL, source_tiles * work.rounded.groups * sizeof(Block));
    if (!work.whole.y || !work.rounded.blocks) return 0;
    in_parallel(call, rotate_and_round, &work.rounded, source_tiles);

    const int64_t fitting = STRIPE_BYTES / (work.whole.groups * sizeof(Block)), threads = num_threads();
    work.stripe_rows = TILE * divided_up(tiles, divided_up(tiles, MIN(MOST_TILES, MAX(FEWEST_TILES, fitting))));
    const int64_t stripes = divided_up(rows, work.stripe_rows);
    work.parts = stripes < 4 * threads ? MIN(threads, work.whole.panels) : 1;
    in_parallel(call, convolve_stripe, &work, stripes * work.parts);
    return !work.has_failed;
}
OPERATOR("ConvolutionInt8", convolution_int8, 1, FLOAT, UINT8, UINT16, INT32, FLOAT, INT32, FLOAT, FLOAT)
