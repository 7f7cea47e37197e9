// A run's data and source models stay outside its folder.
// It records their hashes, and names one that has changed.
#pragma once

#include "src/settings/settings.h"

// Hashes the saved model and its tokenizer.
// A run that has a checkpoint does without them, and keeps their hashes.
void hash_source_model(Inputs *, const Settings *, bool has_checkpoint);
void input_hashes_to_json(cJSON *about, const InputHashes *);

// Compares the hashes that both sides have. A resumed run or a branch is refused, and others get a warning.
bool check_input_hashes(const Inputs *, const Settings *, Error *);
// Collective. Each rank reads the files for itself,
// and on another machine the same path may hold something else.
bool check_ranks_have_same_inputs(const Inputs *, const Settings *, Error *);
// Refuses an input of a resumed run that is no longer where it was, and says how to name its new place.
bool check_inputs_exist(const Settings *, bool has_checkpoint, Error *);
