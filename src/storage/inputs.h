// These are what a command has opened, and what all its runs share. setup/ makes them from the settings.
#pragma once

#include "src/data/dataset.h"
#include "src/storage/saved_model.h"

// These files lie outside a run's folder.
typedef enum { INPUT_DATA, INPUT_VAL_DATA, INPUT_MODEL, INPUT_TOKENIZER, INPUT_KINDS } InputKind;
static const char *const INPUT_HASH_KEYS[INPUT_KINDS] = {"data_sha256", "val_data_sha256", "init_sha256",
                                                         "tokenizer_sha256"};

typedef struct {
    Hash of[INPUT_KINDS];
} InputHashes;

typedef struct {
    Backend *backend;
    ModelSource model;
    const Safetensors *branch; // Runs start from this checkpoint of another run; or NULL.
    Dataset data;
    InputHashes hashes;
    // Work on the host uses these, whatever the device.
    int host_threads;
    const char *host_isa;
} Inputs;
