// Opens the device, the model and the data that the settings name. These functions write what they settle,
// such as sizes, the device and absolute paths, back into the settings. Close the inputs even if one fails.
#pragma once

#include "src/setup/resume.h"

// Collective. A resumed run's `checkpoint` takes the place of --init, and may be NULL.
// So does `branch`, unless it is NULL or not open.
bool inputs_open_for_training(Inputs *, Settings *, const Safetensors *checkpoint, const Safetensors *branch,
                              Error *);
// This one has random tokens and random weights, for benchmarks.
bool inputs_open_random(Inputs *, Settings *, Error *);
// This one opens only the device and --model. The data can follow.
bool inputs_open_model(Inputs *, Settings *, Error *);
bool inputs_open_data(Inputs *, const Settings *, Error *);
void inputs_close(Inputs *);

// Says how to get the default text, if that is what the settings name and it is missing.
bool check_default_data(const Settings *, Error *);

// Says on stderr what will be trained, on what and where. `folder` may be NULL.
void inputs_announce(const Inputs *, const Settings *, const char *folder);
// Returns the command's settings, with a description of the inputs under "about". The caller deletes it.
cJSON *inputs_record(const Inputs *, const Settings *, unsigned recipe_features);
// Returns the request for the folder that --out names.
FolderRequest folder_request(const Inputs *, const Settings *, const char *label);
