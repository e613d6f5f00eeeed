/* The activation of vocoders: y = x + gain * sin(frequency * x)^2.
 *
 *   x                  float [rows, channels]   with at least 16 channels
 *   frequency, gain    float [channels]
 *   filter             float [TAPS]             for FilteredSnake, which works at twice the rate, against aliasing.
 *                                               Before each of its two filters, the first and last rows are repeated. */
#include "runtime.h"
#include "vectors.h"

enum { TAPS = 12, REACH = TAPS / 2 - 1, ROWS_PER_TASK = 96 };

typedef struct {
    const float *x, *frequency, *gain, *filter;
    float *y;
    int64_t rows, channels;
    int has_failed;
} Work;

/* The last vector of a row may overlap the one before it. */
#define FOR_VECTORS(at) \
    for (int64_t next = 0, at = 0; next < work->channels; next += LANES, at = MIN(next, work->channels - LANES))
#define VECTOR(array, row, at) (*(Floats *)((array) + (row) * work->channels + (at)))

INLINE Floats snake(const Work *work, Floats x, int64_t at) {
    /* The square has a period of pi, which is taken off in two parts. */
    const Floats angle = x * VECTOR(work->frequency, 0, at);
    const Floats turns = __builtin_convertvector(rounded(angle * 0.318309886f), Floats);
    const Floats rest = multiply_add(turns, splat(8.74227766e-8f), multiply_add(turns, splat(-3.14159274f), angle));
    static const float taylor[] = {1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f};
    Floats series = splat(-1.0f / 39916800);
    UNROLL for (int term = 0; term < 5; term++) series = multiply_add(series, rest * rest, splat(taylor[term]));
    const Floats sine = series * rest;
    return multiply_add(sine * sine, VECTOR(work->gain, 0, at), x);
}

static void plain_rows(void *shared, size_t task) {
    const Work copy = *(Work *)shared, *work = &copy; /* Which no store can alias. */
    for (int64_t row = task * ROWS_PER_TASK; row < MIN((int64_t)(task + 1) * ROWS_PER_TASK, work->rows); row++)
        FOR_VECTORS(at) VECTOR(work->y, row, at) = snake(work, VECTOR(work->x, row, at), at);
}

static void filtered_rows(void *shared, size_t task) {
    const Work copy = *(Work *)shared, *work = &copy;
    const int64_t first = task * ROWS_PER_TASK, count = MIN(ROWS_PER_TASK, work->rows - first);
    float *doubled = scratch(OF_TASK, (2 * ROWS_PER_TASK + TAPS) * work->channels * sizeof(float));
    if (!doubled) {
        ((Work *)shared)->has_failed = 1;
        return;
    }
    for (int64_t row = 0; row < 2 * (count + REACH); row++) {
        const int64_t place = MIN(MAX(2 * first - REACH + row, 0), 2 * work->rows - 1) + REACH;
        int64_t sources[TAPS / 2];
        Floats weights[TAPS / 2];
        UNROLL for (int tap = 0; tap < TAPS / 2; tap++) {
            sources[tap] = MIN(MAX(place / 2 - tap, 0), work->rows - 1);
            weights[tap] = splat(2 * work->filter[place % 2 + 2 * tap]);
        }
        FOR_VECTORS(at) {
            Floats sum = {0};
            UNROLL for (int tap = 0; tap < TAPS / 2; tap++)
                sum = multiply_add(VECTOR(work->x, sources[tap], at), weights[tap], sum);
            VECTOR(doubled, row, at) = snake(work, sum, at);
        }
    }
    Floats weights[TAPS];
    UNROLL for (int tap = 0; tap < TAPS; tap++) weights[tap] = splat(work->filter[tap]);
    for (int64_t row = 0; row < count; row++) {
        FOR_VECTORS(at) {
            Floats sum = {0};
            UNROLL for (int tap = 0; tap < TAPS; tap++)
                sum = multiply_add(VECTOR(doubled, 2 * row + tap, at), weights[tap], sum);
            VECTOR(work->y, first + row, at) = sum;
        }
    }
}

static int activate(Call *call, void (*task)(void *, size_t), const float *filter) {
    const Tensor x = input(call, 0);
    Work work = {x.data, input(call, 1).data, input(call, 2).data, filter, .rows = x.shape[0], .channels = x.shape[1]};
    work.y = output(call, 0, work.rows, work.channels);
    if (work.y) in_parallel(call, task, &work, (work.rows + ROWS_PER_TASK - 1) / ROWS_PER_TASK);
    return (work.y || !work.rows) && !work.has_failed;
}

static int plain_snake(Call *call) { return activate(call, plain_rows, NULL); }
OPERATOR("Snake", plain_snake, 1, FLOAT, FLOAT, FLOAT)

static int filtered_snake(Call *call) { return activate(call, filtered_rows, input(call, 3).data); }
OPERATOR("FilteredSnake", filtered_snake, 1, FLOAT, FLOAT, FLOAT, FLOAT)
