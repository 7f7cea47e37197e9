// The table behind parsing, --help, validation and run.json.
#pragma once

#include "src/settings/settings.h"

typedef enum { KIND_INTEGER, KIND_NUMBER, KIND_BOOLEAN, KIND_CHOICE, KIND_TEXT, KIND_LIST } Kind;

enum {
    ABOVE_MIN = 1 << 0, // the bound itself is outside the range
    BELOW_MAX = 1 << 1,
    NEEDS_SCALER = 1 << 2,
    NEEDS_COSINE = 1 << 3,
    CPU_ONLY = 1 << 4,
    PER_RUN = 1 << 5,    // a comparison varies it, so its own config leaves it out
    UNRECORDED = 1 << 6, // about the output, not the run
    OPTIONAL = 1 << 7,   // text that may be empty
    NEEDS_REWINDS = 1 << 8,
    NEEDS_SHARDS = 1 << 9,
    FIXED = 1 << 10, // a resumed run keeps it
    NEEDS_LOSS_SCALE = 1 << 11,
    NEEDS_HISTORY = 1 << 12,
    NEEDS_BLOCKS = 1 << 13,
    NEEDS_ALARMS = 1 << 14,
    NEEDS_SUGGESTION = 1 << 15,
    NEEDS_SPIKES = 1 << 16,
    NEEDS_TAIL = 1 << 17,
    AUDITED = 1 << 18, // it bears on the gradients, so `audit` takes it too
};

typedef struct {
    const char *key;
    size_t offset;
    Kind kind;
    uint32_t traits;
    uint32_t commands;    // that take it; 0 for those that run steps
    uint32_t also;        // further commands, of those that train nothing
    const char *value;    // its name in --help; for a choice, the choices
    const char *fallback; // the default; in brackets, a description of one that is worked out later
    double min, max;
    const char *help;
    const char *heading; // of the --help section that starts here
} Setting;

extern const Setting SETTINGS[];
extern const int SETTING_COUNT;

// "--loss-shrink" for loss_shrink.
typedef struct {
    char text[48];
} Flag;
Flag setting_flag(const Setting *);

const Setting *setting_of(const Settings *, const void *member);

static inline bool setting_in_command(const Setting *s, Command command) {
    const uint32_t commands = s->commands ? s->commands : COMMAND_TRAIN | COMMAND_COMPARE | COMMAND_BENCH;
    return (commands | s->also | (s->traits & AUDITED ? COMMAND_AUDIT : 0)) & command;
}
