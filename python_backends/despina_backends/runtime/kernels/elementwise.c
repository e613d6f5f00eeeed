/* What stands between a decoder's matmuls. ONNX Runtime has these too, but takes several passes over the memory. */
#include "runtime.h"
#include "vectors.h"

enum { NUMBERS_PER_TASK = 1 << 15 };

typedef struct {
    const float *x, *residual, *weight, *settings;
    float *y, *sum;
    int64_t rows, width, rows_per_task;
} Work;

static void by_rows(const Call *call, void (*task)(void *, size_t), Work *work) {
    work->rows_per_task = MAX(1, NUMBERS_PER_TASK / work->width);
    in_parallel(call, task, work, (work->rows + work->rows_per_task - 1) / work->rows_per_task);
}

#define FOR_ROWS_OF(task) \
    for (int64_t row = task * work->rows_per_task; row < MIN((task + 1) * work->rows_per_task, work->rows); row++)

static void gate_rows(void *shared, size_t task) {
    const Work *work = shared;
    const float linear = -work->settings[0], cubic = -work->settings[1];
    FOR_ROWS_OF(task) {
        const Floats *gates = (const Floats *)(work->x + 2 * row * work->width), *ups = gates + work->width / LANES;
        for (int64_t i = 0; i < work->width / LANES; i++) {
            Floats exponent = gates[i] * multiply_add(gates[i] * gates[i], splat(cubic), splat(linear));
            ((Floats *)(work->y + row * work->width))[i] =
                gates[i] * ups[i] / (1 + exponential(smaller(exponent, splat(87))));
        }
    }
}

/* GatedActivation: y = up * gate * sigmoid(a * gate + b * gate^3), which covers SiLU and GELU's tanh form.
 *
 *   x         float [rows, 2 * width]   the gates, and then the ups; width is a multiple of 16
 *   settings  float [2]                 a and b */
static int gated_activation(Call *call) {
    Tensor x = input(call, 0);
    Work work = {.x = x.data, .settings = input(call, 1).data, .rows = x.shape[0], .width = x.shape[1] / 2};
    work.y = output(call, 0, work.rows, work.width);
    if (work.y) by_rows(call, gate_rows, &work);
    return work.y || !work.rows;
}
OPERATOR("GatedActivation", gated_activation, 1, FLOAT, FLOAT)

static void norm_rows(void *shared, size_t task) {
    const Work *work = shared;
    FOR_ROWS_OF(task) {
        const Floats *x = (const Floats *)(work->x + row * work->width);
        const Floats *residual = (const Floats *)(work->residual + row * work->width);
        Floats *sum = (Floats *)(work->sum + row * work->width), *y = (Floats *)(work->y + row * work->width);
        Floats squares[16 / LANES] = {0};
        for (int64_t i = 0; i < work->width / LANES; i += 16 / LANES) {
            UNROLL for (int part = 0; part < 16 / LANES; part++) {
                Floats value = sum[i + part] = x[i + part] + residual[i + part];
                squares[part] = multiply_add(value, value, squares[part]);
            }
        }
        float factor = 1 / __builtin_sqrtf(sum_of_sixteen(squares) / work->width + *work->settings);
        for (int64_t i = 0; i < work->width / LANES; i++) y[i] = sum[i] * factor * ((const Floats *)work->weight)[i];
    }
}

/* AddAndNorm: the RMS norm of x + residual, and that sum.
 *
 *   x, residual  float [rows, width]   width is a multiple of 16
 *   weight       float [width]
 *   epsilon      float [] */
static int add_and_norm(Call *call) {
    Tensor x = input(call, 0);
    Work work = {
        .x = x.data,
        .residual = input(call, 1).data,
        .weight = input(call, 2).data,
        .settings = input(call, 3).data,
        .y = output(call, 0, x.shape[0], x.shape[1]),
        .sum = output(call, 1, x.shape[0], x.shape[1]),
        .rows = x.shape[0],
        .width = x.shape[1],
    };
    if (work.y && work.sum) by_rows(call, norm_rows, &work);
    return (work.y && work.sum) || !work.rows;
}
OPERATOR("AddAndNorm", add_and_norm, 2, FLOAT, FLOAT, FLOAT, FLOAT)
