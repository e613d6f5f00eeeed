/* Group normalization, channels last, and then SiLU if asked.
 *
 *   x            [rows, height, width, channels]    channels is a multiple of 16
 *   gain, bias   [channels]
 *   settings     the number of groups, epsilon, and 1 for SiLU */
#include <math.h>

#include "runtime.h"
#include "vectors.h"

enum { RUN = 256 }; /* Pixels in a task: few enough to add up in single precision. */

typedef struct {
    const float *x;
    float *y;
    float *moments; /* [rows, runs, 2, channels]: sums and sums of squares, of distances from a run's first pixel. */
    float *lines;   /* [rows, 3, channels]: mean, slope and bias. */
    int64_t pixels, channels, runs;
    int has_silu;
} Job;

INLINE int64_t run_start(const Job *job, size_t index) {
    return (index / job->runs * job->pixels + index % job->runs * RUN) * job->channels;
}

INLINE int64_t run_length(const Job *job, size_t index) { return MIN(RUN, job->pixels - index % job->runs * RUN); }

static void measure(void *shared, size_t index) {
    const Job *job = shared;
    int64_t vectors = job->channels / LANES, length = run_length(job, index);
    const Floats *x = (const Floats *)(job->x + run_start(job, index));
    Floats *sums = (Floats *)job->moments + index * 2 * vectors, *squares = sums + vectors;
    for (int64_t at = 0; at < 2 * vectors; at++) sums[at] = splat(0);
    for (int64_t pixel = 1; pixel < length; pixel++)
        for (int64_t at = 0; at < vectors; at++) {
            Floats distance = x[pixel * vectors + at] - x[at];
            sums[at] += distance;
            squares[at] = multiply_add(distance, distance, squares[at]);
        }
}

static void fit(const Job *job, int64_t row, int64_t first, int64_t size, const float *gain, float epsilon) {
    double sum = 0, squares = 0, count = (double)job->pixels * size;
    for (int64_t index = row * job->runs; index < (row + 1) * job->runs; index++) {
        const float *moments = job->moments + index * 2 * job->channels, *origins = job->x + run_start(job, index);
        for (int64_t channel = first; channel < first + size; channel++) {
            double origin = origins[channel], length = run_length(job, index);
            sum += moments[channel] + length * origin;
            squares += moments[job->channels + channel] + origin * (2.0 * moments[channel] + length * origin);
        }
    }
    double mean = sum / count, scale = 1 / sqrt(MAX(0, squares / count - mean * mean) + epsilon);
    float *line = job->lines + row * 3 * job->channels;
    for (int64_t channel = first; channel < first + size; channel++) {
        line[channel] = mean;
        line[job->channels + channel] = scale * gain[channel];
    }
}

static void apply(void *shared, size_t index) {
    const Job *job = shared;
    int64_t vectors = job->channels / LANES, start = run_start(job, index), length = run_length(job, index);
    const Floats *x = (const Floats *)(job->x + start), *line = (Floats *)job->lines + index / job->runs * 3 * vectors;
    Floats *y = (Floats *)(job->y + start);
    for (int64_t pixel = 0; pixel < length; pixel++)
        for (int64_t at = 0; at < vectors; at++) {
            Floats value = multiply_add(*x++ - line[at], line[vectors + at], line[2 * vectors + at]);
            if (job->has_silu) value /= 1 + exponential(-larger(value, splat(-87)));
            *y++ = value;
        }
}

static int group_norm(Call *call) {
    Tensor x = input(call, 0);
    const float *gain = input(call, 1).data, *bias = input(call, 2).data, *settings = input(call, 3).data;
    Job job = {.x = x.data, .pixels = x.shape[1] * x.shape[2], .channels = x.shape[3], .has_silu = settings[2]};
    int64_t rows = x.shape[0], group = job.channels / (int64_t)settings[0];
    job.runs = (job.pixels + RUN - 1) / RUN;
    job.y = shaped_output(call, 0, x.shape, 4);
    job.lines = scratch(OF_CALL, rows * (3 + 2 * job.runs) * job.channels * sizeof(float));
    if (!job.y || !job.lines) return 0;
    job.moments = job.lines + rows * 3 * job.channels;
    in_parallel(call, measure, &job, rows * job.runs);
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t first = 0; first < job.channels; first += group) fit(&job, row, first, group, gain, settings[1]);
        for (int64_t at = 0; at < job.channels; at++) job.lines[(row * 3 + 2) * job.channels + at] = bias[at];
    }
    in_parallel(call, apply, &job, rows * job.runs);
    return 1;
}
OPERATOR("GroupNorm", group_norm, 1, FLOAT, FLOAT, FLOAT, FLOAT)
