// Every setting of the program. Each is a flag, a key of a --config file and a row of one table.
#pragma once

#include <stddef.h>

#include "src/base/json.h"

typedef enum {
    COMMAND_TRAIN = 1 << 0,
    COMMAND_COMPARE = 1 << 1,
    COMMAND_BENCH = 1 << 2,
    COMMAND_AUDIT = 1 << 3,
    COMMAND_EVAL = 1 << 4,
    COMMAND_SAMPLE = 1 << 5,
    COMMAND_TOKENIZE = 1 << 6,
    COMMAND_EXPORT = 1 << 7,
    COMMAND_QUANTIZE = 1 << 8,
} Command;
const char *command_name(Command);

// A later source wins. The third is the run that is being resumed.
typedef enum { FROM_DEFAULT, FROM_PRESET, FROM_SAVED, FROM_FILE, FROM_FLAG } Source;

enum { MAX_SETTINGS = 128 };

typedef char Text[PATH_SIZE];

typedef struct {
    Text data, data_format, val_data, tokenizer, tokenizer_from, data_order;
    double val_fraction;
    int64_t eval_every, eval_windows;

    int64_t layers, heads, width, context, vocab_size;
    bool qk_norm, attn_scale;
    double embed_gain, qk_init_gain;
    Text preset, head, gelu, weight_init, init;

    int64_t steps, batch, grad_accum, warmup, decay_steps, seed;
    double lr, min_lr, adam_eps, weight_decay, grad_clip;
    Text schedule, decay;
    bool recompute;
    int64_t logit_rows;

    Text recipe, inject, scale_rounding;
    int64_t amax_history, amax_margin;
    double loss_shrink, loss_scale, growth_factor, backoff_factor;
    int64_t growth_interval, max_skips, count_every;

    bool alarms, stop_on_alarm;
    int64_t trace_every;

    Text device, isa;
    int64_t threads;

    int64_t checkpoint_every, checkpoint_keep, max_rewinds;
    bool rewind_on_spike;
    double spike_factor, rewind_lr_factor;
    Text resume;

    Text reduce_format, gather_format;
    int64_t zero_stage;

    Text out;
    bool overwrite, json;

    Text recipes, shrinks;
    int64_t seeds;

    double seconds, peak_tflops;
    int64_t matmul_size;

    Text model, suggest, format;
    int64_t batches;
    bool rank_sites;
    double budget;

    Text prompt, prompt_file, kv_cache, shard_format;
    int64_t tokens, top_k;
    double temperature;

    Text weights, method, activations, embedding;
    int64_t group, calibration_tokens;
    bool zero_point, act_order, compare;
    double damping;

    Source sources[MAX_SETTINGS]; // by row of the table
} Settings;

// Where a member of `settings` got its value.
Source settings_source(const Settings *settings, const void *member);
static inline bool settings_given(const Settings *settings, const void *member) {
    return settings_source(settings, member) != FROM_DEFAULT;
}

// Defaults, then the --config files, then the other flags. Each value is checked against its own range.
// `arguments` ends with NULL.
bool settings_parse(Settings *, Command, char **arguments, Error *);

// Fills in what was not given from a resumed run's saved settings, and refuses a change to those that are
// fixed.
bool settings_adopt(Settings *, const cJSON *saved, const char *path, Error *);

// Takes those values of a preset's JSON that nothing has set.
void settings_fill(Settings *, const char *json);

// Checks the settings against each other, and fills in the defaults that depend on others.
// `features` are the recipe's, or those of any recipe of a comparison.
bool settings_resolve(Settings *, unsigned features, Error *);

// Whether the setting of a single run stands in for its list. Both from one source is a contradiction.
bool settings_single_wins(bool *wins, const Settings *, const void *single, const void *list,
                          const char *names, Error *);

// Sets a number from one item of a list, within the range of `member`'s row. `flag` is the list's.
bool settings_set_item(Settings *, double *member, const char *item, const char *flag, Error *);

// The settings that apply, as a config that repeats the command.
cJSON *settings_to_json(const Settings *, Command, unsigned features);

void settings_print_help(Command);

// Copies the next comma-separated item, trimmed, and moves the cursor past it. False when none is left.
bool list_next(const char **cursor, Text item);
