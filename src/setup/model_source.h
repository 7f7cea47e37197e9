// Decides which model a command works on, from a saved model and the flags.
#pragma once

#include "src/settings/settings.h"

// Opens the saved model, if there is one, and settles the sizes and the tokenizer. A resumed run's
// `checkpoint` takes the saved model's place, and may be NULL. Close the source even if this fails.
bool model_source_begin(ModelSource *, Settings *, const Safetensors *checkpoint, Error *);
// Settles the vocabulary's size, which may depend on the data, and checks the saved weights against the
// result. `largest_id` is the largest token id in any token file, or -1.
bool model_source_finish(ModelSource *, Settings *, int64_t largest_id, Error *);

// Does both for --model, which has to describe itself.
bool model_source_open(ModelSource *, Settings *, Error *);
bool model_source_check_unquantized(const ModelSource *, Error *);
