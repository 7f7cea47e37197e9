// Quantizes a whole model into a folder.
#pragma once

#include "src/setup/experiment.h"

typedef enum { METHOD_RTN, METHOD_GPTQ, METHOD_AWQ, METHODS } Method;
extern const char *const METHOD_NAMES[METHODS];

typedef struct {
    CodeKind weights;
    Method method;
    bool integer_inputs;
} Scheme;

Scheme scheme_of(const Settings *);

// The model as that scheme packs it, with the settings' groups, zero points and embedding where they apply.
ModelConfig quantized_config(const ModelConfig *, Scheme, const Settings *);

// Calibrates on the experiment's data, if it has any. `bytes` is the size of the file.
bool quantize_model(int64_t *bytes, const char *folder, Scheme, const Experiment *, const Settings *,
                    Error *);

// comparison.c: quantizes by several schemes, and prints what each costs.
bool quantize_and_compare(const Experiment *, const Settings *, Error *);
