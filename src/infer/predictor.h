// A saved model in a back end's memory, with no gradient and no optimizer: for `eval` and `sample`.
#pragma once

#include "src/model/model.h"
#include "src/setup/experiment.h"

typedef struct {
    Backend *backend;
    Model model;
    int32_t *feed; // [2, max_rows]: the inputs and the targets
    double *loss_sum;
} Predictor;

typedef struct {
    int64_t rows;       // of one pass: whole sequences, unless there is a cache
    int64_t logit_rows; // 0 for the default
    int64_t cached;     // the positions that the key-value cache holds, or 0 for none
} PredictorShape;

// With the weights of the experiment's file. A back end holds one at a time. Close it even if this fails.
bool predictor_open(Predictor *, const Experiment *, const Settings *, const Recipe *, PredictorShape,
                    Error *);
void predictor_close(Predictor *);

// A pass over tokens on the host. With a cache they are one sequence's, from `position`.
Pass predictor_pass(const Predictor *, const int32_t *inputs, int64_t rows, int64_t position);
// Adds the losses of the batch's tokens to `sum`.
bool predictor_add_loss(double *sum, const Predictor *, Batch, Error *);
// After `model_forward`: the logits of some rows, as [rows, V] on the host.
bool predictor_logits(float *logits, const Pass *, int64_t first_row, int64_t rows, Error *);
