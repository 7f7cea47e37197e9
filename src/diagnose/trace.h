// tensors.jsonl: what every site of the model sees in one step.
#pragma once

#include "src/report/journal.h"
#include "src/train/trainer.h"

bool trace_is_due(const Settings *, int64_t step);
// Collective. Call it before that step is launched.
bool trace_step(Trainer *, Journal *, int64_t step, Error *);
