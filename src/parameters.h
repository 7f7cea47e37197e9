// The model's parameters as the rows of one table, which initialization, files and the memory plan all walk.
// They lie back to back in one array, so the optimizer and the gradient counts meet no padding.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t layers, heads, width, context, vocab;
    bool qk_norm, attn_scale;
    double embed_gain;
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
} Parameter;

static inline int64_t parameter_size(const Parameter *p) { return p->rows * p->cols; }

// Steps to the next row, starting from a zeroed Parameter. False after the last.
bool parameter_next(Parameter *, const ModelConfig *);
int64_t parameter_tensors(const ModelConfig *);
int64_t parameter_total(const ModelConfig *);

// Elements `first` to `first + count - 1`, drawn as PyTorch's defaults are.
void parameter_initialize(float *values, const Parameter *, int64_t first, int64_t count, uint64_t seed);
