// A sweep is a grid of settings. A point of it is a JSON object, such as {"lr": 0.01, "qk_norm": true}.
#pragma once

#include "src/settings/settings.h"

typedef struct {
    cJSON *axes;    // {"lr": [0.001, 0.01], ...}
    cJSON **points; // The last axis varies fastest. Without axes there is one point, which is empty.
    int count;
} Sweep;

// Reads --sweep. Free the sweep even if this fails.
bool sweep_parse(Sweep *, Settings *, Error *);
void sweep_free(Sweep *);
void sweep_apply(Settings *, const cJSON *point);
// Returns how many points lie between neighbouring values of that axis.
int sweep_stride(const cJSON *axis);
