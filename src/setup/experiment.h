// What all runs of one command share: the device, the data, the model's shape and any starting weights.
#pragma once

#include "src/data/dataset.h"
#include "src/storage/weights_file.h"

typedef struct {
    Backend *backend;
    Dataset data;
    Vocabulary vocabulary;
    ModelConfig config;
    Safetensors init; // has no header without --init
} Experiment;

// What a resumed run has to agree with.
typedef struct {
    const Safetensors *checkpoint; // or NULL; it takes the place of --init
    const char *data_sha256;       // or ""
} Past;

// Collective. Reads and checks every input, and writes what it settles (sizes, device, paths) back into the
// settings. `past` may be NULL. Close the experiment even if this fails.
bool experiment_open(Experiment *, Settings *, const Past *, Error *);
// The same with random tokens and random weights.
bool experiment_open_without_data(Experiment *, Settings *, Error *);
// The device and --model alone, for the commands that train nothing. Its file takes the place of --init's.
bool experiment_open_model(Experiment *, Settings *, Error *);
bool experiment_check_unquantized(const Experiment *, Error *);
// After that, all of --data with nothing held out.
bool experiment_read_whole(Experiment *, Settings *, Error *);
void experiment_close(Experiment *);

// Says on stderr what will be trained, on what and where. `folder` may be NULL.
void experiment_announce(const Experiment *, const Settings *, const char *folder);
// Adds the same to the "about" of a run's record.
void experiment_describe(cJSON *about, const Experiment *);
