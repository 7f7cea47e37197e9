// Takes the calibration tokens through a model one layer at a time, so that each layer is judged on what the
// quantized layers before it really give. Only the residual stream is kept, on the host.
#pragma once

#include "src/infer/predictor.h"
#include "src/quantize/rounding.h"

enum { LINEARS = 4 }; // of a layer, in the order of their parameters

typedef struct {
    Predictor predictor;
    Backend *cpu;
    Matrix residual; // [tokens, D], as it reaches the next layer
} Calibration;

// On the experiment's training tokens, or if it has none, on random ones. Close it even if this fails.
bool calibration_open(Calibration *, const Experiment *, const Settings *, Backend *cpu, Error *);
void calibration_close(Calibration *);

void statistics_free(InputStatistics *);

// Of the inputs of the layer's linear layers. The caller frees them, even if this fails.
bool calibration_observe(InputStatistics seen[LINEARS], Calibration *, int64_t layer, Error *);
// A bias with no data stays as it is.
void calibration_replace(Calibration *, int64_t layer, int linear, Matrix weights, Matrix bias);
// Moves the stream past the layer. After the last one, `at_head` gets the statistics of the head's input.
bool calibration_advance(InputStatistics *at_head, Calibration *, int64_t layer, Error *);
