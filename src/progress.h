// Progress on stderr: a bar with the time left on a terminal, and plain lines anywhere else.
#pragma once

#include "src/telemetry.h"

typedef struct {
    char label[96];
    int64_t steps, steps_shown; // the last step, and how many have been taken since `started`
    int64_t steps_after;        // of the runs that follow this one, for the time left
    bool terminal;
    double started, last_shown;
} Progress;

Progress progress_begin(const char *label, int64_t steps, int64_t steps_after);
void progress_show(Progress *, const StepReport *);
// For work that is not steps: that it has reached this one of its items.
void progress_count(Progress *, const char *item, int64_t reached);
// A line of its own.
void progress_note(const Progress *, const char *message);
void progress_end(const Progress *);
