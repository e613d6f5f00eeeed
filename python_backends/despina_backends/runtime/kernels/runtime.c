/* Registers the operators with ONNX Runtime.
 *
 * Its wheel has no headers. Its C API is a table of functions that only ever grows at the end, so we name the few
 * entries that we call by their places. */
#include "runtime.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { API_VERSION = 17 };
enum {
    CREATE_STATUS = 0,
    CREATE_DOMAIN = 26,
    DOMAIN_ADD = 27,
    ADD_DOMAIN = 28,
    TENSOR_DATA = 51,
    SHAPE_DIMENSIONS = 62,
    TENSOR_SHAPE = 65,
    GET_INPUT = 90,
    GET_OUTPUT = 91,
    RELEASE_STATUS = 93,
    RELEASE_SHAPE = 99,
    PARALLEL_FOR = 274,
};
enum { STATUS_FAIL = 1 };

static void *const *api;
/* The entry at `place`, as a function of these parameters that returns a status, or NULL for success. */
#define API(place, ...) ((void *(*)(__VA_ARGS__))api[place])

Tensor input(const Call *call, size_t index) {
    Tensor tensor = {0};
    void *value, *shape;
    API(GET_INPUT, const Call *, size_t, void **)(call, index, &value);
    API(TENSOR_DATA, void *, void **)(value, &tensor.data);
    API(TENSOR_SHAPE, void *, void **)(value, &shape);
    API(SHAPE_DIMENSIONS, void *, int64_t *, size_t)(shape, tensor.shape, 4);
    API(RELEASE_SHAPE, void *)(shape);
    return tensor;
}

float *shaped_output(Call *call, size_t index, const int64_t *shape, size_t rank) {
    void *value, *data = NULL;
    void *status = API(GET_OUTPUT, Call *, size_t, const int64_t *, size_t, void **)(call, index, shape, rank, &value);
    if (status)
        API(RELEASE_STATUS, void *)(status);
    else
        API(TENSOR_DATA, void *, void **)(value, &data);
    return data;
}

static atomic_int thread_limit = 1;

/* It may be called while a graph runs, and holds from the next operator on. */
__attribute__((visibility("default"))) void limit_threads(int count) { thread_limit = count; }
int num_threads(void) { return thread_limit; }

typedef struct {
    _Alignas(128) atomic_size_t next;
    size_t stop;
} Run;

typedef struct {
    void (*task)(void *, size_t);
    void *shared;
    Run *runs;
    size_t num_runs;
} Loop;

/* A thread that has done its own run helps with the others, so one that the system has put aside holds up little. */
static void take_runs(void *shared, size_t own) {
    const Loop *loop = shared;
    for (size_t turn = 0; turn < loop->num_runs; turn++) {
        Run *run = loop->runs + (own + turn) % loop->num_runs;
        for (size_t index; (index = run->next++) < run->stop;) loop->task(loop->shared, index);
    }
}

void in_parallel(const Call *call, void (*task)(void *, size_t), void *shared, size_t count) {
    size_t num_runs = num_threads();
    if (num_runs > count) num_runs = count;
    if (!num_runs) return;
    Run runs[num_runs];
    for (size_t run = 0; run < num_runs; run++) runs[run] = (Run){run * count / num_runs, (run + 1) * count / num_runs};
    Loop loop = {task, shared, runs, num_runs};
    API(PARALLEL_FOR, const Call *, void (*)(void *, size_t), size_t, size_t, void *)(call, take_runs, num_runs, 0,
                                                                                      &loop);
}

void *scratch(Use use, size_t bytes) {
    static _Thread_local void *memory[NUM_USES];
    static _Thread_local size_t size[NUM_USES];
    if (bytes > size[use]) {
        free(memory[use]);
        size[use] = 2 * (bytes + 63) / 64 * 64;
        memory[use] = aligned_alloc(64, size[use]);
        size[use] = memory[use] ? size[use] : 0;
    }
    return memory[use];
}

/* The runtime's description of an operator, as of API_VERSION, and then ours. */
typedef struct Operator Operator;
struct Operator {
    uint32_t version;
    void *unused_create;
    const char *(*get_name)(const Operator *);
    const char *(*get_provider)(const Operator *);
    int (*get_input_type)(const Operator *, size_t);
    size_t (*count_inputs)(const Operator *);
    int (*get_output_type)(const Operator *, size_t);
    size_t (*count_outputs)(const Operator *);
    void *unused_compute;
    void (*destroy)(void *);
    int (*is_input_optional)(const Operator *, size_t);
    int (*is_output_optional)(const Operator *, size_t);
    int (*get_input_memory)(const Operator *, size_t);
    void *unused_variadics[4];
    void *(*create)(const Operator *, const void *api, const void *node, void **kernel);
    void *(*compute)(void *kernel, Call *);
    void *unused_later[7];

    Signature ours;
    Operator *next;
};

static const char *get_name(const Operator *self) { return self->ours.name; }
static const char *get_provider(const Operator *self) { return "CPUExecutionProvider"; }
static int get_input_type(const Operator *self, size_t index) { return self->ours.input_types[index]; }
static size_t count_inputs(const Operator *self) { return self->ours.num_inputs; }
static int get_output_type(const Operator *self, size_t index) { return FLOAT; }
static size_t count_outputs(const Operator *self) { return self->ours.num_outputs; }
static int by_default(const Operator *self, size_t index) { return 0; }
static void destroy(void *kernel) {}

/* Operators keep no state, so each is its own kernel. */
static void *create(const Operator *self, const void *table, const void *node, void **kernel) {
    *kernel = (void *)self;
    return NULL;
}

static void *compute(void *kernel, Call *call) {
    const Operator *self = kernel;
    return self->ours.run(call) ? NULL : API(CREATE_STATUS, int, const char *)(STATUS_FAIL, "Out of memory");
}

static Operator *operators;

void add_operator(Signature signature) {
    Operator *added = malloc(sizeof *added);
    *added = (Operator){
        .version = API_VERSION, .get_name = get_name, .get_provider = get_provider,
        .get_input_type = get_input_type, .count_inputs = count_inputs, .get_output_type = get_output_type,
        .count_outputs = count_outputs, .destroy = destroy, .is_input_optional = by_default,
        .is_output_optional = by_default, .get_input_memory = by_default, .create = create, .compute = compute,
        .ours = signature, .next = operators,
    };
    operators = added;
}

__attribute__((visibility("default"))) void *RegisterCustomOps(void *options, void *const *(*const *base)(uint32_t)) {
    static void *domain;
    api = base[0](API_VERSION);
    if (!domain) {
        API(CREATE_DOMAIN, const char *, void **)("despina", &domain);
        for (Operator *each = operators; each; each = each->next) API(DOMAIN_ADD, void *, Operator *)(domain, each);
    }
    return API(ADD_DOMAIN, void *, void *)(options, domain);
}
