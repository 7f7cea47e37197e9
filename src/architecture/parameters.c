#include "src/architecture/parameters.h"

#include <inttypes.h>
#include <stdio.h>

#include "kernels/numerics/random.h"

const char *const HEAD_NAMES[HEAD_KINDS] = {"own", "no_bias", "tied"};

HeadKind head_called(const char *name) {
    HeadKind kind = HEAD_OWN;
    while (kind < HEAD_KINDS && strcmp(HEAD_NAMES[kind], name) != 0) kind++;
    return kind;
}

// A positive size is a multiple of the width.
enum { VECTOR = 0, VOCAB = -1, CONTEXT = -2 };

typedef struct {
    const char *prefix, *role;
    int rows, cols;
    Init init;
    int fan_in;
} Row;

#define NORM(prefix)                                                                                         \
    {prefix, "weight", VECTOR, 1, INIT_ONE, 1}, { prefix, "bias", VECTOR, 1, INIT_ZERO, 1 }
#define LINEAR(prefix, in, out)                                                                              \
    {prefix, "weight", in, out, INIT_UNIFORM, in}, { prefix, "bias", VECTOR, out, INIT_UNIFORM, in }

// Hugging Face GPT-2's names and layouts.
static const Row EMBEDDINGS[] = {{"wte", "weight", VOCAB, 1, INIT_NORMAL, 1},
                                 {"wpe", "weight", CONTEXT, 1, INIT_NORMAL, 1}};
static const Row BLOCK[] = {NORM("ln_1"), LINEAR("attn.c_attn", 1, 3), LINEAR("attn.c_proj", 1, 1),
                            NORM("ln_2"), LINEAR("mlp.c_fc", 1, 4),    LINEAR("mlp.c_proj", 4, 1)};
static const Row HEAD[] = {NORM("ln_f"),
                           {"lm_head", "weight", VOCAB, 1, INIT_UNIFORM, 1},
                           {"lm_head", "bias", VECTOR, VOCAB, INIT_UNIFORM, 1}};

#define LENGTH(array) ((int64_t)(sizeof(array) / sizeof *(array)))

static int64_t size_of(int size, const ModelConfig *c) {
    return size == VECTOR ? 1 : size == VOCAB ? c->vocab : size == CONTEXT ? c->positions : size * c->width;
}

// Each further kind of head lacks one more of the last rows.
static int64_t head_rows(const ModelConfig *c) { return LENGTH(HEAD) - c->head; }

static int64_t end_of(const Parameter *p) { return p->offset + (p->packing.kind ? 0 : parameter_size(p)); }

bool parameter_next(Parameter *p, const ModelConfig *config) {
    const int64_t in_blocks = p->number - LENGTH(EMBEDDINGS),
                  in_head = in_blocks - config->layers * LENGTH(BLOCK);
    if (in_head >= head_rows(config)) return false;
    const Row *row = in_blocks < 0 ? &EMBEDDINGS[p->number]
                     : in_head < 0 ? &BLOCK[in_blocks % LENGTH(BLOCK)]
                                   : &HEAD[in_head];
    *p = (Parameter){
        .number = p->number + 1,
        .rank = row->rows == VECTOR ? 1 : 2,
        .rows = size_of(row->rows, config),
        .cols = size_of(row->cols, config),
        .offset = end_of(p),
        .init = row->init,
        .fan_in = size_of(row->fan_in, config),
    };
    if (row->rows > 0) p->packing = config->blocks;
    if (row->rows == VOCAB) p->packing = config->embedding;
    if (in_blocks >= 0 && in_head < 0)
        snprintf(p->prefix, sizeof p->prefix, "h.%" PRId64 ".%s", in_blocks / LENGTH(BLOCK), row->prefix);
    else
        snprintf(p->prefix, sizeof p->prefix, "%s", row->prefix);
    snprintf(p->name, sizeof p->name, "%s.%s", p->prefix, row->role);
    return true;
}

int64_t parameter_tensors(const ModelConfig *config) {
    return LENGTH(EMBEDDINGS) + config->layers * LENGTH(BLOCK) + head_rows(config);
}

int64_t parameter_total(const ModelConfig *config) {
    Parameter p = {0};
    while (parameter_next(&p, config)) continue;
    return end_of(&p);
}

void parameter_initialize(float *values, const Parameter *p, const ModelConfig *config, int64_t first,
                          int64_t count, InitStyle style) {
    const uint64_t key = random_key(style.seed, STREAM_PARAMETERS + (uint64_t)p->number);
    const double bound = 1 / sqrt((double)p->fan_in);
    double deviation = 1;
    Init init = p->init;
    if (style.as_gpt2) {
        deviation = strstr(p->prefix, "c_proj") ? 0.02 / sqrt(2 * (double)config->layers) : 0.02;
        if (init == INIT_UNIFORM) init = p->rank == 2 ? INIT_NORMAL : INIT_ZERO;
    }
    for (int64_t i = 0; i < count; i++) {
        const uint64_t index = (uint64_t)(first + i);
        switch (init) {
        case INIT_NORMAL: values[i] = (float)(random_normal(key, index) * deviation); break;
        case INIT_UNIFORM: values[i] = (float)((2 * random_uniform(key, index) - 1) * bound); break;
        case INIT_ONE: values[i] = 1; break;
        case INIT_ZERO: values[i] = 0; break;
        }
    }
}
