// The sizes and switches of a model, and the one table that names them for flags and for files.
#pragma once

#include "kernels/numerics/packed.h"
#include "src/base/field.h"

typedef enum {
    HEAD_OWN,     // The head has a matrix and a bias of its own.
    HEAD_NO_BIAS, // It has only the matrix.
    HEAD_TIED,    // It multiplies by the token embeddings.
} HeadKind;

typedef enum { GELU_ERF, GELU_TANH } GeluKind;

typedef struct {
    int64_t layers, heads, width, vocab;
    int64_t context;   // tokens in a sequence
    int64_t positions; // rows of the position embeddings; a saved model may have more than the context
    bool qk_norm, attn_scale;
    double embed_gain;
    GeluKind gelu;
    HeadKind head;

    // Only a quantized model has these.
    Packing layer_packing;     // how the layers' matrices are packed
    Packing embedding_packing; // how the token embeddings and the head are packed
    bool integer_inputs;       // The layers' matmuls round their inputs to int8.
} ModelConfig;

static inline int64_t config_mlp_width(const ModelConfig *c) { return 4 * c->width; }
static inline bool config_is_quantized(const ModelConfig *c) { return c->layer_packing.kind != CODES_NONE; }

// What a flag may do to a field of a model that was saved.
typedef enum {
    SAVED_FIXED,      // The field shapes the weights, so the flag has to agree.
    SAVED_MAY_SHRINK, // The flag may lower it.
    SAVED_MAY_CHANGE, // No weight depends on it.
} SavedRule;

// A row gives a member of ModelConfig its flag, its key in our files and its key in a config.json.
typedef struct {
    Field field;
    SavedRule saved;
    bool common;        // The short --help shows its flag.
    bool in_every_file; // A file may lack any other field, and then means its default.

    // These describe the key of transformers' GPT2Config. Without one, only the default can be exported.
    const char *hf_key;
    const char *hf_default;   // as JSON
    const Choice *hf_choices; // for an enum, its values as JSON
} ModelField;

extern const ModelField MODEL_FIELDS[];
extern const int MODEL_FIELD_COUNT;
