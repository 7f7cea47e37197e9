// Progress on stderr: a bar with the time left on a terminal, and plain lines anywhere else.
#pragma once

#include "src/report/summary.h"

typedef struct {
    char label[96];
    int64_t steps, steps_shown; // the last step, and how many have been taken since `started`
    int64_t steps_after;        // of the runs that follow this one, for the time left
    bool terminal;
    double started, last_shown;
} ProgressBar;

ProgressBar progress_bar_begin(const char *label, int64_t steps, int64_t steps_after);
void progress_show(ProgressBar *, const StepReport *);
// For work that is not steps: that it has reached this one of its items.
void progress_bar_count(ProgressBar *, const char *item, int64_t reached);
// A line of its own.
void progress_bar_note(const ProgressBar *, const char *message);
void progress_bar_end(const ProgressBar *);
