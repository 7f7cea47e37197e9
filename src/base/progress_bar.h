// Shows progress on stderr: a line that is redrawn on a terminal, and plain lines anywhere else.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    char label[160];
    int64_t total;
    bool terminal;
    double started, last_shown;
} ProgressBar;

ProgressBar progress_bar_begin(const char *label, int64_t total);
// Whether enough time has passed to show something new. If so, the wait starts again.
bool progress_bar_is_due(ProgressBar *);

// Shows that the work has reached item number `reached` of the total, as in "eval window 3/40".
void progress_bar_count(ProgressBar *, const char *item, int64_t reached);
// On a terminal, draws a bar with `detail` after it.
void progress_bar_draw(const ProgressBar *, int64_t reached, const char *detail);
// Prints a line that stays.
void progress_bar_note(const ProgressBar *, const char *message);
void progress_bar_end(const ProgressBar *);
