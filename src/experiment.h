// What all runs of one command share: the device, the data, the model's shape and any starting weights.
#pragma once

#include "src/dataset.h"
#include "src/weights_file.h"

typedef struct {
    Backend *backend;
    Dataset data;
    Vocabulary vocabulary;
    ModelConfig config;
    Safetensors init; // has no header without --init
} Experiment;

// Reads and checks every input, and writes what it settles (sizes, device, paths) back into the settings.
// Close the experiment even if this fails.
bool experiment_open(Experiment *, Settings *, Error *);
// The same with random tokens and random weights.
bool experiment_open_without_data(Experiment *, Settings *, Error *);
void experiment_close(Experiment *);

// Says on stderr what will be trained, on what and where.
void experiment_announce(const Experiment *, const Settings *);
