/* Layers whose memory of a sequence is a state, which lives in a page of the KV cache. Both take:
 *
 *   runs    int32 [sequences, 6]   each a `Run`
 *   pages   uint8 [pages, bytes]   written in place
 *
 * A draft's tokens may be taken back, so a page serves any length from its last sure token to the draft's end. */
#include <math.h>
#include <string.h>

#include "runtime.h"
#include "vectors.h"

enum { MAX_REWIND = 7, STRIP = 32, CHANNELS_PER_TASK = 512 };

/* One sequence's tokens in a pass. The state before them is in the source page, which may be the target too. */
typedef struct {
    int32_t first, count, start, num_drafts, source, target;
} Run;

typedef struct {
    const Run *runs;
    char *pages;
    int64_t num_runs, page_bytes;
} States;

static States read_states(const Call *call, int64_t offset) {
    Tensor runs = input(call, 1), pages = input(call, 2);
    return (States){runs.data, (char *)pages.data + offset, runs.shape[0], pages.shape[1]};
}

INLINE void *page_of(const States *states, int64_t page) { return states->pages + page * states->page_bytes; }
INLINE Floats silu(Floats x) { return x / (1 + exponential(smaller(-x, splat(87)))); }

typedef struct {
    States states;
    const float *x, *weight;
    float *y;
    int64_t channels, taps, has_silu, parts;
} Convolution;

/* The state is a ring of the last inputs, by position. */
static void convolve(void *shared, size_t index) {
    const Convolution *work = shared;
    const Run *run = work->states.runs + index / work->parts;
    const int64_t channels = work->channels, ring = work->taps + MAX_REWIND, stop = run->start + run->count;
    const int64_t low = index % work->parts * CHANNELS_PER_TASK, high = MIN(low + CHANNELS_PER_TASK, channels);
    const float *past = page_of(&work->states, run->source), *x = work->x + run->first * channels;
#define INPUT_AT(at) ((at) < run->start ? past + (at) % ring * channels : x + ((at) - run->start) * channels)
    for (int64_t position = run->start; position < stop; position++) {
        const int64_t num_taps = MIN(work->taps, position + 1);
        const float *inputs[num_taps];
        for (int64_t age = 0; age < num_taps; age++) inputs[age] = INPUT_AT(position - age);
        float *y = work->y + (run->first + position - run->start) * channels;
        for (int64_t i = low; i < high; i += LANES) {
            Floats sum = {0};
            for (int64_t age = 0; age < num_taps; age++) {
                const float *weight = work->weight + (work->taps - 1 - age) * channels;
                sum = multiply_add(*(const Floats *)(inputs[age] + i), *(const Floats *)(weight + i), sum);
            }
            *(Floats *)(y + i) = work->has_silu ? silu(sum) : sum;
        }
    }
    float *present = page_of(&work->states, run->target);
    for (int64_t at = MAX(present == past ? run->start : 0, stop - ring); at < stop; at++)
        memcpy(present + at % ring * channels + low, INPUT_AT(at) + low, (high - low) * sizeof(float));
}

/* CausalConvolution: each channel's own, over time.
 *
 *   x       float [tokens, channels]   a multiple of 16
 *   layout  int32 [2]                  this layer's offset in a page, and whether SiLU follows
 *   weight  float [taps, channels]     the last tap meets the newest input */
static int causal_convolution(Call *call) {
    Tensor x = input(call, 0), weight = input(call, 4);
    const int32_t *layout = input(call, 3).data;
    Convolution work = {
        .states = read_states(call, layout[0]),
        .x = x.data,
        .weight = weight.data,
        .y = output(call, 0, x.shape[0], x.shape[1]),
        .channels = x.shape[1],
        .taps = weight.shape[0],
        .has_silu = layout[1],
        .parts = (x.shape[1] + CHANNELS_PER_TASK - 1) / CHANNELS_PER_TASK,
    };
    if (work.y) in_parallel(call, convolve, &work, work.states.num_runs * work.parts);
    return work.y != NULL;
}
OPERATOR("CausalConvolution", causal_convolution, 1, FLOAT, INT32, UINT8, INT32, FLOAT)

/* A draft is not added to the stored matrices. Its inputs are kept, and the next pass replays those that stand. */
typedef struct {
    int32_t num_added, unused[15];
    float numbers[]; /* The matrices, [heads, strips, key_size, STRIP], and then the draft's rows of x and gates. */
} Memory;

typedef struct {
    States states;
    const float *x, *gates, *rates, *norm;
    float *y, epsilon;
    int64_t key_heads, heads, key_size, value_size, width, gate_width;
    int has_failed;
} Delta;

INLINE float *draft_row(const Delta *work, Memory *memory, int64_t index) {
    return memory->numbers + work->heads * work->key_size * work->value_size + index * (work->width + work->gate_width);
}

INLINE float sum_of_squares(const float *x, int64_t size) {
    Floats sums[16 / LANES] = {0};
    for (int64_t i = 0; i < size; i += 16) {
        UNROLL for (int part = 0; part < 16 / LANES; part++) {
            Floats value = ((const Floats *)(x + i))[part];
            sums[part] = multiply_add(value, value, sums[part]);
        }
    }
    return sum_of_sixteen(sums);
}

/* Add one token to a head's matrix, and read the result with its query. */
static void add_token(const Delta *work, int64_t head, const float *x, const float *gates, const float *before,
                      float *after, float *y) {
    enum { PARTS = STRIP / LANES };
    const int64_t size = work->key_size, heads = work->heads;
    const float *query = x + head / (heads / work->key_heads) * size, *key = query + work->key_heads * size;
    const float *value = x + 2 * work->key_heads * size + head * work->value_size;
    const float key_unit = 1 / sqrtf(sum_of_squares(key, size) + 1e-6f);
    const float query_unit = 1 / sqrtf((sum_of_squares(query, size) + 1e-6f) * size);
    const float *own = gates + heads * work->value_size + head, step = own[heads] + work->rates[heads + head];
    const float strength = 1 / (1 + expf(-own[0]));
    const float decay = expf(-work->rates[head] * (step > 20 ? step : log1pf(expf(step))));
    for (int64_t column = 0; column < work->value_size; column += STRIP) {
        const Floats *old = (const Floats *)(before + column * size);
        Floats *new = (Floats *)(after + column * size), change[PARTS] = {0}, read[PARTS] = {0};
        for (int64_t i = 0; i < size; i++) {
            UNROLL for (int part = 0; part < PARTS; part++)
                change[part] = multiply_add(old[i * PARTS + part], splat(key[i]), change[part]);
        }
        UNROLL for (int part = 0; part < PARTS; part++)
            change[part] =
                (((const Floats *)(value + column))[part] - change[part] * (decay * key_unit)) * (strength * key_unit);
        for (int64_t i = 0; i < size; i++) {
            const Floats key_part = splat(key[i]), query_part = splat(query[i]);
            UNROLL for (int part = 0; part < PARTS; part++) {
                Floats number = multiply_add(change[part], key_part, old[i * PARTS + part] * decay);
                new[i * PARTS + part] = number, read[part] = multiply_add(number, query_part, read[part]);
            }
        }
        UNROLL for (int part = 0; part < PARTS; part++) ((Floats *)(y + column))[part] = read[part] * query_unit;
    }
}

static void run_head(void *shared, size_t index) {
    Delta *work = shared;
    const Run *run = work->states.runs + index / work->heads;
    const int64_t head = index % work->heads, size = work->value_size, area = work->key_size * size;
    Memory *source = page_of(&work->states, run->source), *target = page_of(&work->states, run->target);
    float *stored = target->numbers + head * area, *drafted = scratch(OF_TASK, (area + size) * sizeof(float));
    if (!drafted) {
        work->has_failed = 1;
        return;
    }
    const float *state = run->start ? source->numbers + head * area : memset(stored, 0, area * sizeof(float));
    /* A decayed number would become subnormal, which some CPUs take a hundred times as long over. */
    const unsigned modes = _mm_getcsr();
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
    for (int64_t kept = 0; run->start && kept < MIN(MAX_REWIND, run->start - source->num_added); kept++) {
        const float *row = draft_row(work, source, kept);
        add_token(work, head, row, row + work->width, state, stored, drafted + area);
        state = stored;
    }
    for (int64_t token = run->first; token < run->first + run->count; token++) {
        const float *gates = work->gates + token * work->gate_width;
        float *after = token < run->first + run->count - run->num_drafts ? stored : drafted;
        float *y = work->y + (token * work->heads + head) * size;
        add_token(work, head, work->x + token * work->width, gates, state, after, y);
        state = after;
        const float unit = 1 / sqrtf(sum_of_squares(y, size) / size + work->epsilon);
        for (int64_t i = 0; i < size / LANES; i++)
            ((Floats *)y)[i] *= unit * ((const Floats *)work->norm)[i] * silu(((const Floats *)(gates + head * size))[i]);
    }
    _mm_setcsr(modes);
}

/* GatedDeltaNet: the gated delta rule on unit queries and keys, and then each head's gated RMS norm.
 *
 *   x       float [tokens, 2 * key_heads * key_size + heads * value_size]   queries, keys and values
 *   layout  int32 [3]                 this layer's offset in a page, key_heads, and key_size, a multiple of 16
 *   gates   float [tokens, heads * (value_size + 2)]   the norm's gates, each head's strength, and each head's step
 *   rates   float [2, heads]          of decay, and the bias of the step
 *   norm    float [value_size]        a multiple of STRIP
 *   epsilon float [] */
static int gated_delta_net(Call *call) {
    Tensor x = input(call, 0), gates = input(call, 4), rates = input(call, 5), norm = input(call, 6);
    const int32_t *layout = input(call, 3).data;
    Delta work = {
        .states = read_states(call, layout[0]),
        .x = x.data,
        .gates = gates.data,
        .rates = rates.data,
        .norm = norm.data,
        .y = output(call, 0, x.shape[0], rates.shape[1] * norm.shape[0]),
        .epsilon = *(float *)input(call, 7).data,
        .key_heads = layout[1],
        .heads = rates.shape[1],
        .key_size = layout[2],
        .value_size = norm.shape[0],
        .width = x.shape[1],
        .gate_width = gates.shape[1],
    };
    if (!work.y) return 0;
    in_parallel(call, run_head, &work, work.states.num_runs * work.heads);
    for (const Run *run = work.states.runs; run < work.states.runs + work.states.num_runs; run++) {
        Memory *target = page_of(&work.states, run->target);
        target->num_added = run->start + run->count - run->num_drafts;
        for (int64_t index = 0; index < run->num_drafts; index++) {
            const int64_t token = run->first + run->count - run->num_drafts + index;
            float *row = draft_row(&work, target, index);
            memcpy(row, work.x + token * work.width, work.width * sizeof(float));
            memcpy(row + work.width, work.gates + token * work.gate_width, work.gate_width * sizeof(float));
        }
    }
    return !work.has_failed;
}
OPERATOR("GatedDeltaNet", gated_delta_net, 1, FLOAT, INT32, UINT8, INT32, FLOAT, FLOAT, FLOAT, FLOAT)
