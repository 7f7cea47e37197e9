#include "src/parameters.h"

#include <inttypes.h>
#include <stdio.h>

#include "kernels/numerics/random.h"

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
    return size == VECTOR ? 1 : size == VOCAB ? c->vocab : size == CONTEXT ? c->context : size * c->width;
}

bool parameter_next(Parameter *p, const ModelConfig *config) {
    const int64_t in_blocks = p->number - LENGTH(EMBEDDINGS),
                  in_head = in_blocks - config->layers * LENGTH(BLOCK);
    if (in_head >= LENGTH(HEAD)) return false;
    const Row *row = in_blocks < 0 ? &EMBEDDINGS[p->number]
                     : in_head < 0 ? &BLOCK[in_blocks % LENGTH(BLOCK)]
                                   : &HEAD[in_head];
    *p = (Parameter){
        .number = p->number + 1,
        .rank = row->rows == VECTOR ? 1 : 2,
        .rows = size_of(row->rows, config),
        .cols = size_of(row->cols, config),
        .offset = p->offset + parameter_size(p),
        .init = row->init,
        .fan_in = size_of(row->fan_in, config),
    };
    if (in_blocks >= 0 && in_head < 0)
        snprintf(p->prefix, sizeof p->prefix, "h.%" PRId64 ".%s", in_blocks / LENGTH(BLOCK), row->prefix);
    else
        snprintf(p->prefix, sizeof p->prefix, "%s", row->prefix);
    snprintf(p->name, sizeof p->name, "%s.%s", p->prefix, row->role);
    return true;
}

int64_t parameter_tensors(const ModelConfig *config) {
    return LENGTH(EMBEDDINGS) + config->layers * LENGTH(BLOCK) + LENGTH(HEAD);
}

int64_t parameter_total(const ModelConfig *config) {
    Parameter p = {0};
    while (parameter_next(&p, config)) continue;
    return p.offset + parameter_size(&p);
}

void parameter_initialize(float *values, const Parameter *p, int64_t first, int64_t count, uint64_t seed) {
    const uint64_t key = random_key(seed, STREAM_PARAMETERS + (uint64_t)p->number);
    const double bound = 1 / sqrt((double)p->fan_in);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t index = (uint64_t)(first + i);
        switch (p->init) {
        case INIT_NORMAL: values[i] = (float)random_normal(key, index); break;
        case INIT_UNIFORM: values[i] = (float)((2 * random_uniform(key, index) - 1) * bound); break;
        case INIT_ONE: values[i] = 1; break;
        case INIT_ZERO: values[i] = 0; break;
        }
    }
}
