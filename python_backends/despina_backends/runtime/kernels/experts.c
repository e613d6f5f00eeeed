/* The matmul of a mixture of experts, over any of the kernels. It reads only the experts that are chosen.
 *
 *   x       float [tokens, k, inputs], or [tokens, 1, inputs] if a token's experts share a row
 *   chosen  int64 [tokens, k]            the last input; matmul.h has those between
 *   y       float [tokens, k, outputs]
 *
 * A pair is a token and one of its experts. Rows are rounded once, and then copied to each expert that takes them. */
#include "matmul.h"

typedef struct {
    Kernel kernel;
    Product whole; /* Its blocks are in the order of x. */
    Product *used; /* One for each expert that has rows. Its places are its pairs. */
    int64_t pairs_per_row;
} Mixture;

static void gather_rows(void *shared, size_t index) {
    const Mixture *mixture = shared;
    const Product *expert = mixture->used + index;
    for (int64_t row = 0; row < expert->rows; row++) {
        const int64_t source = expert->places[row] / mixture->pairs_per_row;
        const Block *from = mixture->whole.blocks + source / TILE * expert->groups;
        Block *to = expert->blocks + row / TILE * expert->groups;
        for (int64_t group = 0; group < expert->groups; group++) {
            memcpy(to[group].quads[row % TILE], from[group].quads[source % TILE], GROUP);
            to[group].rows[row % TILE] = from[group].rows[source % TILE];
        }
    }
}

static void multiply_panel(void *shared, size_t index) {
    const Mixture *mixture = shared;
    mixture->kernel.multiply_panel(mixture->used + index / mixture->whole.panels, index % mixture->whole.panels);
}

int multiply_experts(Call *call, Kernel kernel) {
    const Tensor x = input(call, 0), scales = input(call, 2), chosen = input(call, 5);
    const int64_t *experts = chosen.data, num_experts = scales.shape[0], num_pairs = chosen.shape[0] * chosen.shape[1];
    Product whole = read_product(call, x.shape[0] * x.shape[1], x.shape[2]);
    whole.y = shaped_output(call, 0, (int64_t[]){chosen.shape[0], chosen.shape[1], whole.outputs}, 3);
    if (!num_pairs) return 1;

    const int64_t tiles = divided_up(whole.rows, TILE), most_used = MIN(num_experts, num_pairs);
    const int64_t num_blocks = (tiles + num_pairs / TILE + most_used) * whole.groups;
    const size_t table_bytes = most_used * sizeof(Product) + (num_pairs + num_experts) * sizeof(int64_t);
    whole.blocks = scratch(OF_CALL, num_blocks * sizeof(Block) + table_bytes);
    if (!whole.y || !whole.blocks) return 0;
    Product *used = (Product *)(whole.blocks + num_blocks);
    int64_t *pairs = (int64_t *)(used + most_used), *counts = pairs + num_pairs;

    /* A counting sort. Each count gives way to where its expert's next pair goes. */
    memset(counts, 0, num_experts * sizeof *counts);
    for (int64_t pair = 0; pair < num_pairs; pair++) counts[experts[pair]]++;
    int64_t num_used = 0;
    for (int64_t expert = 0, first = 0, tile = tiles; expert < num_experts; expert++) {
        if (!counts[expert]) continue;
        Product *product = used + num_used++;
        *product = whole;
        product->codes += expert * STREAMS * whole.stream_bytes;
        product->scales += expert * scales.shape[1];
        product->rows = counts[expert];
        product->places = pairs + first;
        product->blocks += tile * whole.groups;
        counts[expert] = first;
        first += product->rows, tile += divided_up(product->rows, TILE);
    }
    for (int64_t pair = 0; pair < num_pairs; pair++) pairs[counts[experts[pair]]++] = pair;

    Mixture mixture = {kernel, whole, used, num_pairs / whole.rows};
    in_parallel(call, kernel.round_tile, &whole, tiles);
    in_parallel(call, gather_rows, &mixture, num_used);
    in_parallel(call, multiply_panel, &mixture, num_used * whole.panels);
    for (int64_t index = 0; index < num_used; index++)
        if (used[index].has_failed) return 0;
    return 1;
}
