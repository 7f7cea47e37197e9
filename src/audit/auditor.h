// Runs the same batches through fp32 and through other recipes, from the same weights, and compares the
// gradients.
#pragma once

#include "src/diagnose/probe.h"

typedef struct {
    const Experiment *experiment;
    const Settings *settings;
    int64_t count;    // of the parameters
    float *reference; // [batches, count]: fp32's gradients
    float *gradients; // [count]
    double loss;      // fp32's
} Auditor;

// Sums of products of a recipe's gradient g and the reference r.
typedef struct {
    double gg, gr, rr, errors; // the last is of (g - r)^2
} Agreement;

static inline double agreement_error(const Agreement *a) { return sqrt(a->errors / a->rr); }
static inline double agreement_cosine(const Agreement *a) { return a->gr / (sqrt(a->gg) * sqrt(a->rr)); }

// A recipe at one loss scale, over some batches.
typedef struct {
    Agreement all;
    double loss, flushed_fraction;
    bool overflows, underflows; // in any batch: the step would be skipped, or count towards the alarm
    bool clips;                 // a gradient, in a cast that follows the loss scale
} Reading;

// Close it even if this fails.
bool auditor_open(Auditor *, const Experiment *, const Settings *, Error *);
void auditor_close(Auditor *);

// With the audited weights. A back end holds one trainer at a time. Close it even if this fails.
bool auditor_open_trainer(Trainer *, const Auditor *, const Recipe *, Error *);
// `by_parameter` is NULL, or has an element per row of the parameter table, which are added to.
bool auditor_read(Reading *, Agreement *by_parameter, Auditor *, Trainer *, float loss_scale, int64_t batches,
                  Error *);
// The whole gradient's relative error, with a trainer of its own. It is infinite after an overflow.
bool auditor_error_of(double *relative_error, Auditor *, const Recipe *, float loss_scale, int64_t batches,
                      Error *);

// Each of these adds its findings to an object, as docs/diagnosis.md lists them.

// window.c
bool audit_window(cJSON *, Auditor *, Trainer *, Error *);
// ranking.c. `sites` is of a trainer that may have been closed since.
bool audit_ranking(cJSON *, Auditor *, const Recipe *, const Site *sites, int64_t count, float loss_scale,
                   Error *);
// suggestion.c. It also writes the file of --suggest.
bool audit_suggestion(cJSON *, Auditor *, Error *);

// tables.c: the whole report, for a person.
void audit_print(const cJSON *report);
