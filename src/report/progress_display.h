// Shows a run's steps on stderr.
// A terminal gets a bar, and every step that is skipped or evaluated gets a line.
#pragma once

#include "src/base/progress_bar.h"
#include "src/train/trainer.h"

typedef struct {
    ProgressBar bar;
    int64_t steps_after; // The runs that follow this one have so many steps.
    int64_t steps_shown;
} ProgressDisplay;

void progress_display_step(ProgressDisplay *, const StepReport *);
