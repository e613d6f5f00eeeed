/* A 3x3 convolution with stride 1 and zero padding, channels last, by Winograd's F(4x4, 3x3): a tile of 4x4 pixels
 * takes 36 multiplications for each pair of channels, in place of 144.
 *
 *   x        [rows, height, width, inputs]          inputs is a multiple of CHUNK
 *   weights  [panels, inputs, 9, PANEL]
 *   bias     [outputs]                              outputs = panels * PANEL
 *
 * Transformed weights are four times the size, so they are made anew for each block of tiles, and stay in the cache. */
#include "runtime.h"
#include "vectors.h"

enum { PANEL = 32, CHUNK = 32, POINTS = 36, BLOCK = 48, LINE = 16 };
enum { AT_ONCE = LANES == 16 ? 12 : 6 }; /* Tiles whose sums, two vectors each, fit the registers. */
enum { ROUND_BYTES = 6 << 20 };          /* Of transformed pixels, which should stay in the last cache. */
/* A point's matrix is a line longer than it needs, or all 36 would fall into the same sets of the cache. */
enum { WEIGHTS_STRIDE = CHUNK * PANEL + LINE, SUMS_STRIDE = BLOCK * PANEL + LINE };

typedef struct {
    const float *x, *weights, *bias;
    float *y;
    float *pixels; /* Of this round: [blocks, chunks, POINTS, stride], and in a stride [tiles, CHUNK]. */
    int64_t height, width, inputs, outputs, down, across, num_tiles, block, stride, first_tile;
} Job;

typedef struct {
    int64_t row, top, left;
} Place;

INLINE Place place_of(const Job *job, int64_t tile) {
    return (Place){tile / (job->down * job->across), tile / job->across % job->down * 4, tile % job->across * 4};
}

INLINE float *pixels_of(const Job *job, int64_t block, int64_t chunk) {
    return job->pixels + (block * (job->inputs / CHUNK) + chunk) * POINTS * job->stride;
}

/* The three transforms along one axis. The weights' fractions are in the pixels' transform, which runs less often. */
INLINE void spread_pixels(const Floats *d, int from, Floats *v, int64_t to) {
    Floats odd = d[3 * from] - 4 * d[from], even = d[4 * from] - 4 * d[2 * from];
    Floats far_odd = 2 * (d[3 * from] - d[from]), far_even = d[4 * from] - d[2 * from];
    v[0] = d[0] + (even - d[2 * from]) * 0.25f;
    v[to] = (even + odd) * (-1.0f / 6);
    v[2 * to] = (even - odd) * (-1.0f / 6);
    v[3 * to] = (far_even + far_odd) * (1.0f / 24);
    v[4 * to] = (far_even - far_odd) * (1.0f / 24);
    v[5 * to] = d[5 * from] - 4 * d[3 * from] - odd;
}

INLINE void spread_weights(const Floats *g, int from, Floats *u, int to) {
    Floats a = g[0], b = g[from], c = g[2 * from], near = a + c, far = multiply_add(c, splat(4), a);
    u[0] = a;
    u[to] = near + b;
    u[2 * to] = near - b;
    u[3 * to] = multiply_add(b, splat(2), far);
    u[4 * to] = multiply_add(b, splat(-2), far);
    u[5 * to] = c;
}

INLINE void gather_sums(const Floats *m, int from, Floats *y, int to) {
    Floats even = m[from] + m[2 * from], odd = m[from] - m[2 * from];
    Floats far_even = m[3 * from] + m[4 * from], far_odd = m[3 * from] - m[4 * from];
    y[0] = m[0] + even + far_even;
    y[to] = multiply_add(far_odd, splat(2), odd);
    y[2 * to] = multiply_add(far_even, splat(4), even);
    y[3 * to] = multiply_add(far_odd, splat(8), odd) + m[5 * from];
}

static void transform_tile(void *shared, size_t index) {
    const Job *job = shared;
    Place place = place_of(job, job->first_tile + index);
    const float *sources[POINTS];
    for (int point = 0; point < POINTS; point++) {
        int64_t top = place.top + point / 6 - 1, left = place.left + point % 6 - 1;
        int is_inside = top >= 0 && top < job->height && left >= 0 && left < job->width;
        sources[point] = is_inside ? job->x + ((place.row * job->height + top) * job->width + left) * job->inputs : NULL;
    }
    for (int64_t channel = 0; channel < job->inputs; channel += LANES) {
        Floats half[POINTS];
        UNROLL for (int column = 0; column < 6; column++) {
            Floats d[6];
            UNROLL for (int line = 0; line < 6; line++) {
                const float *source = sources[6 * line + column];
                d[line] = source ? *(const Floats *)(source + channel) : splat(0);
            }
            spread_pixels(d, 1, half + column, 6);
        }
        float *target = pixels_of(job, index / job->block, channel / CHUNK) + index % job->block * CHUNK + channel % CHUNK;
        UNROLL for (int line = 0; line < 6; line++)
            spread_pixels(half + 6 * line, 1, (Floats *)(target + 6 * line * job->stride), job->stride / LANES);
    }
}

static void transform_weights(const float *plain, float *spread) {
    for (int channel = 0; channel < CHUNK; channel++)
        for (int lane = 0; lane < PANEL; lane += LANES) {
            const Floats *g = (const Floats *)(plain + channel * 9 * PANEL + lane);
            Floats half[18];
            UNROLL for (int column = 0; column < 3; column++)
                spread_weights(g + column * PANEL / LANES, 3 * PANEL / LANES, half + column, 3);
            float *target = spread + channel * PANEL + lane;
            UNROLL for (int line = 0; line < 6; line++)
                spread_weights(half + 3 * line, 1, (Floats *)(target + 6 * line * WEIGHTS_STRIDE), WEIGHTS_STRIDE / LANES);
        }
}

INLINE void accumulate(const int count, const float *pixels, const float *weights, float *sums, int is_first) {
    for (int lane = 0; lane < PANEL; lane += 2 * LANES) {
        Floats low[AT_ONCE], high[AT_ONCE];
        UNROLL for (int tile = 0; tile < count; tile++) {
            const Floats *sum = (const Floats *)(sums + tile * PANEL + lane);
            low[tile] = is_first ? splat(0) : sum[0];
            high[tile] = is_first ? splat(0) : sum[1];
        }
        for (int channel = 0; channel < CHUNK; channel++) {
            const Floats *pair = (const Floats *)(weights + channel * PANEL + lane);
            Floats first = pair[0], second = pair[1];
            prefetch(pixels + (AT_ONCE + channel % AT_ONCE) * CHUNK + channel / AT_ONCE % 2 * LINE);
            UNROLL for (int tile = 0; tile < count; tile++) {
                Floats value = splat(pixels[tile * CHUNK + channel]);
                low[tile] = multiply_add(value, first, low[tile]);
                high[tile] = multiply_add(value, second, high[tile]);
            }
        }
        UNROLL for (int tile = 0; tile < count; tile++) {
            Floats *sum = (Floats *)(sums + tile * PANEL + lane);
            sum[0] = low[tile];
            sum[1] = high[tile];
        }
    }
}

static void accumulate_point(int64_t count, const float *pixels, const float *weights, float *sums, int is_first) {
#define TAKE(size)                                                                     \
    for (; count >= size; count -= size, pixels += size * CHUNK, sums += size * PANEL) \
        accumulate(size, pixels, weights, sums, is_first);
    TAKE(AT_ONCE)
#if LANES == 16
    TAKE(8)
#endif
    TAKE(4) TAKE(2) TAKE(1)
}

static void write_tile(const Job *job, int64_t tile, int64_t channel, const float *sums) {
    Place place = place_of(job, tile);
    Floats half[24], bias = *(const Floats *)(job->bias + channel);
    UNROLL for (int column = 0; column < 6; column++)
        gather_sums((const Floats *)(sums + column * SUMS_STRIDE), 6 * SUMS_STRIDE / LANES, half + column, 6);
    for (int line = 0; line < MIN(4, job->height - place.top); line++) {
        Floats y[4];
        gather_sums(half + 6 * line, 1, y, 1);
        float *target = job->y + ((place.row * job->height + place.top + line) * job->width + place.left) * job->outputs;
        for (int column = 0; column < MIN(4, job->width - place.left); column++)
            *(Floats *)(target + column * job->outputs + channel) = y[column] + bias;
    }
}

/* One panel of outputs for one block of tiles. */
static void convolve_block(void *shared, size_t index) {
    const Job *job = shared;
    int64_t panels = job->outputs / PANEL, block = index / panels, panel = index % panels;
    int64_t first = job->first_tile + block * job->block, count = MIN(job->block, job->num_tiles - first);
    _Alignas(64) float weights[POINTS * WEIGHTS_STRIDE], sums[POINTS * SUMS_STRIDE];
    enum { CHUNK_FLOATS = CHUNK * 9 * PANEL, SHARE = CHUNK_FLOATS / POINTS };
    for (int64_t chunk = 0; chunk < job->inputs / CHUNK; chunk++) {
        const float *plain = job->weights + (panel * (job->inputs / CHUNK) + chunk) * CHUNK_FLOATS;
        const float *pixels = pixels_of(job, block, chunk);
        transform_weights(plain, weights);
        for (int point = 0; point < POINTS; point++) {
            UNROLL for (int at = 0; at < SHARE; at += LINE) prefetch(plain + CHUNK_FLOATS + point * SHARE + at);
            accumulate_point(
                count, pixels + point * job->stride, weights + point * WEIGHTS_STRIDE, sums + point * SUMS_STRIDE, !chunk);
        }
    }
    for (int64_t tile = 0; tile < count; tile++)
        for (int lane = 0; lane < PANEL; lane += LANES)
            write_tile(job, first + tile, panel * PANEL + lane, sums + tile * PANEL + lane);
}

static int convolution(Call *call) {
    Tensor x = input(call, 0), bias = input(call, 2);
    Job job = {
        .x = x.data, .weights = input(call, 1).data, .bias = bias.data,
        .height = x.shape[1], .width = x.shape[2], .inputs = x.shape[3], .outputs = bias.shape[0],
        .down = (x.shape[1] + 3) / 4, .across = (x.shape[2] + 3) / 4,
    };
    job.num_tiles = x.shape[0] * job.down * job.across;
    job.block = MAX(1, MIN(BLOCK, job.num_tiles));
    job.stride = job.block * CHUNK + LINE;
    int64_t block_bytes = job.inputs / CHUNK * POINTS * job.stride * sizeof(float);
    int64_t blocks_in_round = MAX(1, ROUND_BYTES / block_bytes);
    job.y = shaped_output(call, 0, (int64_t[]){x.shape[0], job.height, job.width, job.outputs}, 4);
    job.pixels = scratch(OF_CALL, blocks_in_round * block_bytes);
    if (!job.y || !job.pixels) return 0;
    for (; job.first_tile < job.num_tiles; job.first_tile += blocks_in_round * job.block) {
        int64_t count = MIN(blocks_in_round * job.block, job.num_tiles - job.first_tile);
        in_parallel(call, transform_tile, &job, count);
        in_parallel(call, convolve_block, &job, (count + job.block - 1) / job.block * (job.outputs / PANEL));
    }
    return 1;
}
OPERATOR("Convolution", convolution, 1, FLOAT, FLOAT, FLOAT)
