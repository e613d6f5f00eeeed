/* Attention over the paged KV cache: rotate queries and keys, write keys and values to their pages, attend causally.
 *
 *   packed    float [tokens, (heads + 2 * kv_heads) * head_size]   queries, keys and values side by side
 *   places    int32 [tokens, 3]              each token's row of `tables`, its position, and the end of its image
 *   tables    int32 [sequences, blocks]      the page that holds each BLOCK of positions
 *   pages     uint8 [pages, bytes]           written in place
 *   layout    int32 [8]                      a `Layout`
 *   cos, sin  float [tokens, pairs]          with no pairs, nothing is rotated
 *   settings  float [2 or 2 + heads]         the scale, the soft cap or 0, and any sinks
 *
 * In a page, each head has its keys as [head_size, BLOCK] and then its values as [BLOCK, head_size], in float16 or
 * float32. So both products run along whole vectors, even for a single query.
 *
 * Keys are taken in spans that start at fixed positions. Each span gives a partial softmax, and those are merged in
 * order. So a query's result has the same bits whatever else is in the pass, and whichever threads took its spans. */
#include <math.h>
#include <string.h>

#include "runtime.h"
#include "vectors.h"

enum { BLOCK = 16, SPAN_KEYS = 256, SPAN_BLOCKS = SPAN_KEYS / BLOCK, MAX_HEAD_SIZE = 512 };
enum { QUERIES_AT_ONCE = 6, MAX_VECTORS = 4, TILE_QUERIES = 16 * QUERIES_AT_ONCE, TOKENS_PER_APPEND = 32 };
enum { TASKS_PER_THREAD = 8 }; /* With fewer tiles than this, each span is a task of its own. */

typedef struct {
    int32_t kv_heads, head_size, number_bytes, offset; /* The last is this layer's, in a page. */
    int32_t window, first_seen;
    int32_t sees_image; /* A token sees to the end of its image, and not only to itself. */
    int32_t is_shared;  /* An earlier layer has written the keys and values, so `packed` has only queries. */
} Layout;

/* A softmax over some keys, and the sum of their values by its weights, which are relative to the largest score. */
typedef struct {
    float largest, total, unused[14], sums[];
} Partial;

/* A run of one sequence's queries, which are numbered token by token over the heads that share a key. */
typedef struct {
    int32_t first, count, first_span, num_spans;
    int64_t first_task;
} Tile;

typedef struct {
    const float *packed, *cos, *sin, *sinks;
    const int32_t (*places)[3], *tables;
    char *pages;
    float *y, *queries; /* Rotated and scaled: [kv_heads, tokens * group, head_size]. */
    int64_t tokens, heads, kv_heads, group, head_size, pairs, width;
    Layout layout;
    int64_t table_width, page_bytes, number_bytes, block_bytes;
    float scale, cap;
    Tile *tiles;
    int64_t num_tiles, num_tasks, tile_queries;
    char *partials; /* If spans are tasks: [kv_heads, num_tasks, tile_queries]. */
    int has_failed;
} Work;

INLINE int32_t position_of(const Work *work, int64_t query) { return work->places[query / work->group][1]; }
INLINE int32_t oldest_seen(const Work *work, int64_t query) {
    return MAX(work->layout.first_seen, work->layout.window ? position_of(work, query) + 1 - work->layout.window : 0);
}
INLINE int32_t newest_seen(const Work *work, int64_t query) {
    return work->places[query / work->group][1 + work->layout.sees_image];
}
INLINE size_t partial_bytes(const Work *work) { return sizeof(Partial) + work->head_size * sizeof(float); }
INLINE Partial *nth(const Work *work, void *partials, int64_t index) { return partials + index * partial_bytes(work); }

/* The values follow, `block_bytes` later. */
INLINE char *keys_of(const Work *work, int64_t token, int64_t block, int64_t kv_head) {
    int64_t page = work->tables[work->places[token][0] * work->table_width + block];
    return work->pages + page * work->page_bytes + kv_head * 2 * work->block_bytes;
}

INLINE void rotate_head(const Work *work, int64_t token, float scale, const float *restrict x, float *restrict out) {
    int64_t pairs = work->pairs;
    const float *cos = work->cos + token * pairs, *sin = work->sin + token * pairs;
    for (int64_t i = 0; i < pairs; i++) {
        out[i] = (x[i] * cos[i] - x[pairs + i] * sin[i]) * scale;
        out[pairs + i] = (x[pairs + i] * cos[i] + x[i] * sin[i]) * scale;
    }
    for (int64_t i = 2 * pairs; i < work->head_size; i++) out[i] = x[i] * scale;
}

/* Write a head's numbers in the cache's type, `stride` numbers apart. */
INLINE void store_head(const Work *work, const float *x, char *target, int64_t stride) {
    uint16_t halves[MAX_HEAD_SIZE];
    if (work->number_bytes == sizeof(float)) {
        for (int64_t i = 0; i < work->head_size; i++) ((float *)target)[i * stride] = x[i];
        return;
    }
    for (int64_t i = 0; i < work->head_size; i += LANES) store_halves(halves + i, *(const Floats *)(x + i));
    for (int64_t i = 0; i < work->head_size; i++) ((uint16_t *)target)[i * stride] = halves[i];
}

static void append(void *shared, size_t index) {
    const Work *work = shared;
    int64_t size = work->head_size, kv_head = index % work->kv_heads,
            first = index / work->kv_heads * TOKENS_PER_APPEND;
    for (int64_t token = first; token < MIN(first + TOKENS_PER_APPEND, work->tokens); token++) {
        const float *row = work->packed + token * work->width;
        float *queries = work->queries + (kv_head * work->tokens + token) * work->group * size, key[MAX_HEAD_SIZE];
        int32_t position = work->places[token][1];
        for (int64_t head = 0; head < work->group; head++)
            rotate_head(work, token, work->scale, row + (kv_head * work->group + head) * size, queries + head * size);
        if (work->layout.is_shared) continue;
        rotate_head(work, token, 1, row + (work->heads + kv_head) * size, key);
        char *keys = keys_of(work, token, position / BLOCK, kv_head);
        int64_t offset = position % BLOCK * work->number_bytes;
        store_head(work, key, keys + offset, BLOCK);
        store_head(work, row + (work->heads + work->kv_heads + kv_head) * size,
                   keys + work->block_bytes + offset * size, 1);
    }
}

/* One head's keys of a span, of which those from `begin` to `end` are read. */
typedef struct {
    const char *blocks[SPAN_BLOCKS];
    int32_t start, begin, end; /* The last two count from the first. */
} Span;

INLINE Floats load_numbers(const int width, const char *at) {
    return width == sizeof(float) ? *(const Floats *)at : load_halves((const uint16_t *)at);
}

/* As many as leave the sums in registers, and at least enough to hide the latency of an addition. */
INLINE int vectors_at_once(const int count) { return LANES == 16 || count <= 2 ? MAX_VECTORS : 2; }

INLINE void score_keys(const int count, const int width, const Work *work, const float *queries, const Span *span,
                       float scores[][SPAN_KEYS + MAX_VECTORS * LANES]) {
    const int vectors = vectors_at_once(count);
    const int64_t size = work->head_size, to_values = work->block_bytes;
    for (int32_t key = span->begin / BLOCK * BLOCK; key < span->end; key += vectors * LANES) {
        Floats sums[QUERIES_AT_ONCE][MAX_VECTORS] = {0};
        const char *keys[MAX_VECTORS];
        UNROLL for (int part = 0; part < vectors; part++)
            keys[part] = span->blocks[MIN(key + part * LANES, span->end - 1) / BLOCK] + part * LANES % BLOCK * width;
        for (int64_t pair = 0; pair < size; pair += 2) {
            UNROLL for (int step = 0; step < 2; step++) {
                Floats column[MAX_VECTORS];
                UNROLL for (int part = 0; part < vectors; part++) {
                    const char *at = keys[part] + (pair + step) * BLOCK * width;
                    if (part * LANES % BLOCK == 0 && step * BLOCK * width % 64 == 0) prefetch(at + to_values);
                    column[part] = load_numbers(width, at);
                }
                UNROLL for (int query = 0; query < count; query++) {
                    Floats factor = splat(queries[query * size + pair + step]);
                    UNROLL for (int part = 0; part < vectors; part++)
                        sums[query][part] = multiply_add(factor, column[part], sums[query][part]);
                }
            }
        }
        UNROLL for (int query = 0; query < count; query++) {
            UNROLL for (int part = 0; part < vectors; part++) ((Floats *)&scores[query][key])[part] = sums[query][part];
        }
    }
}

/* Turn one query's scores into weights. */
static void weigh(const Work *work, const Span *span, int64_t query, float *scores, Partial *partial) {
    int32_t low = span->begin / BLOCK * BLOCK, high = (span->end + BLOCK - 1) / BLOCK * BLOCK;
    for (int32_t key = low; work->cap && key < high; key += LANES) {
        Floats *score = (Floats *)(scores + key), decay = exponential(magnitude(*score) * (-2 / work->cap));
        Floats capped = (1 - decay) / (1 + decay) * work->cap;
        *score = choose(*score < 0, -capped, capped);
    }
    for (int32_t key = low; key < MIN(high, oldest_seen(work, query) - span->start); key++) scores[key] = -INFINITY;
    for (int32_t key = MAX(low, newest_seen(work, query) + 1 - span->start); key < high; key++) scores[key] = -INFINITY;
    Floats largest = splat(-INFINITY), totals[BLOCK / LANES] = {0};
    for (int32_t key = low; key < high; key += LANES) largest = larger(largest, *(Floats *)(scores + key));
    largest = largest_lane(largest);
    for (int32_t key = low; key < high; key += BLOCK) {
        UNROLL for (int part = 0; part < BLOCK / LANES; part++) {
            Floats *score = (Floats *)(scores + key) + part;
            totals[part] += *score = exponential(*score - largest);
        }
    }
    partial->largest = largest[0], partial->total = sum_of_sixteen(totals);
}

INLINE void mix_values(const int count, const int width, const int vectors, const Work *work, const Span *span,
                       const Span *next, float weights[][SPAN_KEYS + MAX_VECTORS * LANES], int64_t column, void *out) {
    Floats sums[QUERIES_AT_ONCE][MAX_VECTORS] = {0};
    const int64_t row_bytes = work->head_size * width;
    for (int32_t key = span->begin; key < span->end;) {
        int64_t offset = key % BLOCK * row_bytes + column * width;
        const char *values = span->blocks[key / BLOCK] + work->block_bytes + offset;
        const char *ahead = next->blocks[key / BLOCK] + offset;
        for (int32_t stop = MIN(span->end, (key / BLOCK + 1) * BLOCK); key < stop; key++) {
            Floats row[MAX_VECTORS];
            UNROLL for (int part = 0; part < vectors; part++) {
                if (part * LANES * width % 64 == 0) prefetch(ahead + part * LANES * width);
                row[part] = load_numbers(width, values + part * LANES * width);
            }
            UNROLL for (int query = 0; query < count; query++) {
                Floats weight = splat(weights[query][key]);
                UNROLL for (int part = 0; part < vectors; part++)
                    sums[query][part] = multiply_add(weight, row[part], sums[query][part]);
            }
            values += row_bytes, ahead += row_bytes;
        }
    }
    UNROLL for (int query = 0; query < count; query++) {
        UNROLL for (int part = 0; part < vectors; part++)
            ((Floats *)(nth(work, out, query)->sums + column))[part] = sums[query][part];
    }
}

INLINE void attend_at_once(const int count, const int width, const Work *work, int64_t first, int64_t kv_head,
                           const Span *span, const Span *next, void *out) {
    float scores[QUERIES_AT_ONCE][SPAN_KEYS + MAX_VECTORS * LANES] __attribute__((aligned(64)));
    const int64_t size = work->head_size, vectors = vectors_at_once(count);
    score_keys(count, width, work, work->queries + (kv_head * work->tokens * work->group + first) * size, span, scores);
    for (int query = 0; query < count; query++)
        weigh(work, span, first + query, scores[query], nth(work, out, query));
    int64_t column = 0;
    for (; column + vectors * LANES <= size; column += vectors * LANES)
        mix_values(count, width, vectors, work, span, next, scores, column, out);
    for (; column < size; column += LANES) mix_values(count, width, 1, work, span, next, scores, column, out);
}

/* Up to QUERIES_AT_ONCE queries over one span. Returns 0, and writes nothing, if none of them sees any of its keys. */
static int attend_span(const Work *work, int64_t first, int count, int64_t kv_head, Span *span, const Span *next,
                       void *out) {
    span->begin = MAX(0, oldest_seen(work, first) - span->start);
    span->end = MIN(SPAN_KEYS, newest_seen(work, first + count - 1) + 1 - span->start);
    if (span->begin >= span->end) return 0;
#define CASE(count)                                                                                 \
    case count:                                                                                     \
        if (work->number_bytes == 2) attend_at_once(count, 2, work, first, kv_head, span, next, out); \
        else attend_at_once(count, 4, work, first, kv_head, span, next, out);                       \
        break;
    switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) } /* A copy for each count, so that it unrolls. */
    return 1;
}

/* Blocks that the tile does not see, and which may have no page, are stood in for by the nearest that it does. */
static Span find_span(const Work *work, const Tile *tile, int64_t kv_head, int32_t index) {
    Span span = {.start = index * SPAN_KEYS};
    int32_t oldest = oldest_seen(work, tile->first) / BLOCK;
    int32_t newest = newest_seen(work, tile->first + tile->count - 1) / BLOCK;
    for (int32_t block = 0, token = tile->first / work->group; block < SPAN_BLOCKS; block++)
        span.blocks[block] = keys_of(work, token, MIN(MAX(index * SPAN_BLOCKS + block, oldest), newest), kv_head);
    return span;
}

/* The span that this thread is likely to take next, whose keys it fetches while it mixes values. */
static Span next_span(const Work *work, const Tile *tile, int64_t kv_head, int32_t index) {
    if (index + 1 < tile->first_span + tile->num_spans) return find_span(work, tile, kv_head, index + 1);
    return find_span(work, tile, MIN(kv_head + 1, work->kv_heads - 1), tile->first_span);
}

static void clear(const Work *work, Partial *partial) {
    memset(partial, 0, partial_bytes(work));
    partial->largest = -INFINITY;
}

static void merge(const Work *work, Partial *into, const Partial *later) {
    if (later->largest == -INFINITY) return;
    float largest = MAX(into->largest, later->largest);
    Floats kept = exponential(splat(into->largest - largest)), added = exponential(splat(later->largest - largest));
    for (int64_t i = 0; i < work->head_size / LANES; i++)
        ((Floats *)into->sums)[i] =
            multiply_add(((const Floats *)later->sums)[i], added, ((Floats *)into->sums)[i] * kept);
    into->largest = largest, into->total = into->total * kept[0] + later->total * added[0];
}

static void finish(const Work *work, int64_t query, int64_t kv_head, const Partial *whole) {
    int64_t head = query / work->group * work->heads + kv_head * work->group + query % work->group;
    float sink = work->sinks ? expf(work->sinks[head % work->heads] - whole->largest) : 0;
    float *y = work->y + head * work->head_size, factor = 1 / (whole->total + sink);
    for (int64_t i = 0; i < work->head_size; i++) y[i] = whole->sums[i] * factor;
}

static void attend_tile(void *shared, size_t index) {
    Work *work = shared;
    const Tile *tile = work->tiles + index / work->kv_heads;
    int64_t kv_head = index % work->kv_heads;
    void *wholes = scratch(OF_TASK, (tile->count + QUERIES_AT_ONCE) * partial_bytes(work));
    if (!wholes) {
        work->has_failed = 1;
        return;
    }
    void *parts = nth(work, wholes, tile->count);
    for (int query = 0; query < tile->count; query++) clear(work, nth(work, wholes, query));
    for (int32_t at = tile->first_span; at < tile->first_span + tile->num_spans; at++) {
        Span span = find_span(work, tile, kv_head, at), next = next_span(work, tile, kv_head, at);
        for (int first = 0; first < tile->count; first += QUERIES_AT_ONCE) {
            int count = MIN(QUERIES_AT_ONCE, tile->count - first);
            if (!attend_span(work, tile->first + first, count, kv_head, &span, &next, parts)) continue;
            for (int query = 0; query < count; query++)
                merge(work, nth(work, wholes, first + query), nth(work, parts, query));
        }
    }
    for (int query = 0; query < tile->count; query++)
        finish(work, tile->first + query, kv_head, nth(work, wholes, query));
}

static void attend_one_span(void *shared, size_t index) {
    const Work *work = shared;
    const Tile *tile = work->tiles;
    int64_t kv_head = index / work->num_tasks, task = index % work->num_tasks;
    while (task >= tile->first_task + tile->num_spans) tile++;
    int32_t at = tile->first_span + task - tile->first_task;
    Span span = find_span(work, tile, kv_head, at), next = next_span(work, tile, kv_head, at);
    for (int first = 0; first < tile->count; first += QUERIES_AT_ONCE) {
        int count = MIN(QUERIES_AT_ONCE, tile->count - first);
        void *parts = nth(work, work->partials, index * work->tile_queries + first);
        if (attend_span(work, tile->first + first, count, kv_head, &span, &next, parts)) continue;
        for (int query = 0; query < count; query++) nth(work, parts, query)->largest = -INFINITY;
    }
}

static void merge_spans(void *shared, size_t index) {
    const Work *work = shared;
    const Tile *tile = work->tiles + index / work->kv_heads;
    int64_t kv_head = index % work->kv_heads, first = kv_head * work->num_tasks + tile->first_task;
    Partial *whole = __builtin_alloca(partial_bytes(work));
    for (int query = 0; query < tile->count; query++) {
        clear(work, whole);
        for (int64_t task = first; task < first + tile->num_spans; task++)
            merge(work, whole, nth(work, work->partials, task * work->tile_queries + query));
        finish(work, tile->first + query, kv_head, whole);
    }
}

/* A sequence's tokens are adjacent, and in order. */
static void cut_into_tiles(Work *work) {
    for (int64_t token = 0, next; token < work->tokens; token = next) {
        for (next = token; next < work->tokens && work->places[next][0] == work->places[token][0];) next++;
        for (int64_t first = token * work->group; first < next * work->group; first += TILE_QUERIES) {
            int32_t count = MIN(TILE_QUERIES, next * work->group - first);
            int32_t first_span = oldest_seen(work, first) / SPAN_KEYS;
            int32_t num_spans = newest_seen(work, first + count - 1) / SPAN_KEYS + 1 - first_span;
            work->tiles[work->num_tiles++] = (Tile){first, count, first_span, num_spans, work->num_tasks};
            work->num_tasks += num_spans, work->tile_queries = MAX(work->tile_queries, count);
        }
    }
}

static int attention(Call *call) {
    Tensor packed = input(call, 0), tables = input(call, 2), pages = input(call, 3), cos = input(call, 5);
    const Layout layout = *(Layout *)input(call, 4).data;
    const Tensor settings = input(call, 7);
    const float *numbers = settings.data;
    int64_t tokens = packed.shape[0], kv_heads = layout.kv_heads, size = layout.head_size,
            heads = packed.shape[1] / size - 2 * kv_heads * !layout.is_shared;
    Work work = {
        .packed = packed.data,
        .places = input(call, 1).data,
        .tables = tables.data,
        .pages = (char *)pages.data + layout.offset,
        .cos = cos.data,
        .sin = input(call, 6).data,
        .y = output(call, 0, tokens, heads * size),
        .queries = scratch(OF_CALL, tokens * heads * (size * sizeof(float) + sizeof(Tile))),
        .tokens = tokens,
        .heads = heads,
        .kv_heads = kv_heads,
        .group = heads / kv_heads,
        .head_size = size,
        .pairs = cos.shape[1],
        .table_width = tables.shape[1],
        .page_bytes = pages.shape[1],
        .number_bytes = layout.number_bytes,
        .block_bytes = BLOCK * size * layout.number_bytes,
        .width = packed.shape[1],
        .layout = layout,
        .scale = numbers[0],
        .cap = numbers[1],
        .sinks = settings.shape[0] > 2 ? numbers + 2 : NULL,
    };
    if (tokens && heads && (!work.y || !work.queries)) return 0;
    work.tiles = (Tile *)(work.queries + tokens * heads * size);
    cut_into_tiles(&work);
    in_parallel(call, append, &work, (tokens + TOKENS_PER_APPEND - 1) / TOKENS_PER_APPEND * kv_heads);
    if (work.num_tasks == work.num_tiles || work.num_tiles * kv_heads >= TASKS_PER_THREAD * num_threads()) {
        in_parallel(call, attend_tile, &work, work.num_tiles * kv_heads);
        return !work.has_failed;
    }
    work.partials = scratch(OF_TASK, kv_heads * work.num_tasks * work.tile_queries * partial_bytes(&work));
    if (!work.partials) return 0;
    in_parallel(call, attend_one_span, &work, kv_heads * work.num_tasks);
    in_parallel(call, merge_spans, &work, work.num_tiles * kv_heads);
    return 1;
}
OPERATOR("Attention", attention, 1, FLOAT, INT32, INT32, UINT8, INT32, FLOAT, FLOAT, FLOAT)
