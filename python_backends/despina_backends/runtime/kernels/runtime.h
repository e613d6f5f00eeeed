/* What an operator needs of ONNX Runtime. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct Call Call;

typedef struct {
    void *data;
    int64_t shape[4];
} Tensor;

Tensor input(const Call *call, size_t index);
/* NULL if there is no memory for it. */
float *shaped_output(Call *call, size_t index, const int64_t *shape, size_t rank);
static inline float *output(Call *call, size_t index, int64_t rows, int64_t columns) {
    return shaped_output(call, index, (int64_t[]){rows, columns}, 2);
}

/* Calls task(shared, 0) to task(shared, count - 1) on the session's threads. Each takes a run of them, in order. */
void in_parallel(const Call *call, void (*task)(void *shared, size_t index), void *shared, size_t count);
/* How many it would use now. */
int num_threads(void);

/* At least this many bytes, aligned to a cache line, that are this thread's until it asks for the same use. Or NULL. */
typedef enum { OF_CALL, OF_TASK, OF_STRIPE, NUM_USES } Use;
void *scratch(Use use, size_t bytes);

enum { FLOAT = 1, UINT8 = 2, UINT16 = 4, INT32 = 6, INT64 = 7 };

typedef struct {
    const char *name;
    int (*run)(Call *); /* Returns 0 if memory ran out. */
    size_t num_outputs; /* All are floats. */
    int input_types[16];
    size_t num_inputs;
} Signature;

void add_operator(Signature signature);

/* Registers an operator when the library is loaded. The last arguments are the types of its inputs. */
#define OPERATOR(name, run, num_outputs, ...)                                                                 \
    __attribute__((constructor)) static void add_operator_##run(void) {                                       \
        add_operator((Signature){name, run, num_outputs, {__VA_ARGS__}, sizeof(int[]){__VA_ARGS__} / sizeof(int)}); \
    }
