// The model's parameters as the rows of one table, which initialization, files and the memory plan all walk.
// They lie back to back in one array, so the optimizer and the gradient counts meet no padding.
#pragma once

#include "kernels/numerics/packed.h"

// A tied head multiplies by the token embeddings, and has no bias.
typedef enum { HEAD_OWN, HEAD_NO_BIAS, HEAD_TIED, HEAD_KINDS } HeadKind;
extern const char *const HEAD_NAMES[HEAD_KINDS];
// HEAD_KINDS if there is none of that name.
HeadKind head_called(const char *name);

typedef struct {
    int64_t layers, heads, width, vocab;
    int64_t context, positions; // of a sequence, and of the position embeddings, which may be more
    bool qk_norm, attn_scale, tanh_gelu;
    HeadKind head;
    double embed_gain;
    // Of a quantized model: the blocks' matrices, and the token embeddings and the head.
    Packing blocks, embedding;
    bool integer_inputs;
} ModelConfig;

typedef enum { INIT_NORMAL, INIT_UNIFORM, INIT_ONE, INIT_ZERO } Init;

typedef struct {
    int64_t number;  // from 1; 0 before the first
    char prefix[48]; // h.0.mlp.c_fc
    char name[64];   // h.0.mlp.c_fc.weight
    int rank;
    int64_t rows, cols; // a vector has one row
    int64_t offset;
    Init init;
    int64_t fan_in;
    Packing packing; // with a kind, it has memory of its own, and takes no room in the array
} Parameter;

static inline int64_t parameter_size(const Parameter *p) { return p->rows * p->cols; }
static inline bool parameter_in_block(const Parameter *p) { return strncmp(p->name, "h.", 2) == 0; }

// Steps to the next row, starting from a zeroed Parameter. False after the last.
bool parameter_next(Parameter *, const ModelConfig *);
int64_t parameter_tensors(const ModelConfig *);
// Those in the array.
int64_t parameter_total(const ModelConfig *);

// PyTorch's defaults, or GPT-2's: N(0, 0.02), less by sqrt(2 layers) into the residual stream, and zero
// biases.
typedef struct {
    uint64_t seed;
    bool as_gpt2;
} InitStyle;

// Elements `first` to `first + count - 1`.
void parameter_initialize(float *values, const Parameter *, const ModelConfig *, int64_t first, int64_t count,
                          InitStyle);
