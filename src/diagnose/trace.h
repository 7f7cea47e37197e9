// A trace describes what every site of the model sees in one step. It is written to tensors.jsonl.
#pragma once

#include "src/train/trainer.h"

bool trace_is_due(const Trainer *, int64_t step);
// Collective. Call it before that step is launched. It adds an object per site to the array `lines`.
bool trace_step(cJSON *lines, Trainer *, int64_t step, Error *);
