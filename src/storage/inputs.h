// These are what a command has opened, and what all its runs share. setup/ makes them from the settings.
#pragma once

#include "src/data/dataset.h"
#include "src/storage/saved_model.h"

typedef struct {
    Backend *backend;
    ModelSource model;
    Dataset data;
    // Work on the host uses these, whatever the device.
    int host_threads;
    const char *host_isa;
} Inputs;
