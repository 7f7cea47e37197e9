// In JSON, a histogram maps each power of two's exponent to its count, and leaves out the empty bins.
#pragma once

#include "kernels/numerics/histogram.h"
#include "src/base/json.h"

// `bins` are bins `first` to `first + count - 1`.
static inline cJSON *histogram_to_json(const HistogramBin *bins, int first, int count) {
    cJSON *json = cJSON_CreateObject();
    for (int i = 0; i < count; i++) {
        char exponent[16];
        snprintf(exponent, sizeof exponent, "%d", first + i - F32_BIAS);
        if (bins[i].count) cJSON_AddNumberToObject(json, exponent, (double)bins[i].count);
    }
    return json;
}
