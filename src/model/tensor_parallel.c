// Computes a linear layer's product as Megatron's tensor-parallel ranks do (arXiv 1909.08053).
// Each rank multiplies its slice of the summed axis, and an all-reduce adds up those partial products.
#include "src/model/model.h"

void split_drop_straddling_blocks(const Model *model, const Split *split, Matmul *m) {
    const int64_t slices = split->groups * model->setup.cluster.tensor_parallel;
    const int64_t block = max_i64(m->a.cast.block, m->b.cast.block);
    if (!block || operand_depth(&m->a) % (slices * block) == 0) return;
    if (m->a.cast.block) m->a = operand_along(m->a.tensor, m->a.axis);
    if (m->b.cast.block) m->b = operand_along(m->b.tensor, m->b.axis);
}

// Copies a rank's part of the first `depth` terms along an axis to `memory`.
static Tensor slice_of(const Pass *pass, void *memory, const Tensor *from, SummedAxis axis, int64_t depth,
                       int64_t groups, int64_t rank) {
    const int64_t ranks = pass->model->setup.cluster.tensor_parallel, group = depth / groups;
    const int64_t first = group * rank / ranks, count = group * (rank + 1) / ranks - first;
    const bool by_cols = axis == SUM_OVER_COLS;
    Tensor to = *from;
    to.data = memory;
    to.transposed = NULL;
    *(by_cols ? &to.cols : &to.rows) = groups * count;
    const int64_t bytes = format_bytes(to.cast.format);
    for (int64_t g = 0; g < groups; g++) {
        const int64_t source = g * group + first, target = g * count;
        const RowCopy copy = {.to = by_cols ? tensor_at(&to, 0, target) : tensor_at(&to, target, 0),
                              .from = by_cols ? tensor_at(from, 0, source) : tensor_at(from, source, 0),
                              .rows = by_cols ? to.rows : count,
                              .bytes = (by_cols ? count : to.cols) * bytes,
                              .to_stride = to.cols * bytes,
                              .from_stride = from->cols * bytes};
        pass->backend->copy_rows(pass->backend, &copy);
    }
    return to;
}

// The slice keeps the scale of the whole tensor or row, and takes those of its own blocks.
static Operand operand_slice(const Pass *pass, SliceMemory memory, const Operand *whole, int64_t depth,
                             int64_t groups, int64_t rank) {
    Operand slice = *whole;
    slice.tensor = slice_of(pass, memory.values, &whole->tensor, whole->axis, depth, groups, rank);
    if (!whole->cast.block || !whole->scales) return slice;
    const int64_t lines = whole->axis == SUM_OVER_COLS ? whole->tensor.rows : whole->tensor.cols;
    const Tensor scales = fp32_tensor((float *)whole->scales, lines,
                                      operand_scales_per_line(&whole->cast, operand_depth(whole)));
    slice.scales =
        slice_of(pass, memory.scales, &scales, SUM_OVER_COLS, depth / whole->cast.block, groups, rank).data;
    return slice;
}

// Returns the all-reduced sum of the products, in fp32. A rank adds up its own parts before it sends them.
static Tensor sum_over_ranks(const Pass *pass, const Split *split, const Matmul *products, int count) {
    const Model *m = pass->model;
    const ClusterMemory *memory = &m->cluster;
    const Tensor part = fp32_tensor(memory->part, pass->rows, m->config.width),
                 sum = fp32_tensor(memory->sum, pass->rows, m->config.width);
    for (int64_t turn = 0; turn < all_reduce_turns(m, &split->parts); turn++) {
        const int64_t rank = turn % split->parts.ranks;
        for (int i = 0; i < count; i++) {
            Matmul own = products[i];
            const int64_t depth = operand_depth(&own.a);
            own.a = operand_slice(pass, memory->a, &products[i].a, depth, split->groups, rank);
            own.b = operand_slice(pass, memory->b, &products[i].b, depth, split->groups, rank);
            own.bias = own.aux = (Tensor){0};
            if (i > 0) own.aux = part;
            own.out = part;
            own.product = part.cast;
            own.epilogue = EPILOGUE_ADD;
            own.norm = NULL;
            pass->backend->matmul(pass->backend, &own);
        }
        all_reduce_add(pass, &split->parts, memory->sum, part, turn);
    }
    all_reduce_finish(pass, &split->parts, sum);
    return sum;
}

void split_end_branch(const Pass *pass, const Linear *l, const Matmul *m) {
    Backend *backend = pass->backend;
    const Tensor sum = sum_over_ranks(pass, &l->split, m, 1);
    if (m->bias.data) { // It is added once, after the all-reduce.
        const Tensor bias = tensor_of(pass->model->cluster.part, sum.rows, sum.cols, m->bias.cast);
        const int64_t bytes = tensor_bytes(&m->bias);
        const RowCopy to_every_row = {
            .to = bias.data, .from = m->bias.data, .rows = bias.rows, .bytes = bytes, .to_stride = bytes};
        backend->copy_rows(backend, &to_every_row);
        backend->combine(backend, &sum, 1, &sum, 1, &bias);
    }
    round_in_place(pass, sum, l->output.cast);
    backend->combine(backend, &m->out, 1, &m->aux, 1, &sum);
    if (m->norm) backend->layernorm_forward(backend, m->norm);
}

void split_input_gradient(const Pass *pass, const Linear *const readers[MOST_READERS]) {
    if (readers[0]->split.side != SPLIT_OUTPUTS) return;
    Matmul products[MOST_READERS];
    int count = 0;
    for (; count < MOST_READERS && readers[count]; count++)
        products[count] = linear_product(pass, readers[count], MATMUL_GRAD_INPUT, (Matmul){0});
    const Tensor sum = sum_over_ranks(pass, &readers[0]->split, products, count),
                 out = pass_tensor(pass, readers[0]->grad_input);
    pass->backend->cast_tensor(pass->backend, &out, &sum);
}
