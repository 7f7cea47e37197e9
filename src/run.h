// One run from its first file to its last. The loop in between is in train_gpt.c.
#pragma once

#include "src/progress.h"
#include "src/trainer.h"

typedef struct {
    Trainer trainer;
    RunSummary *summary;
    Progress progress;
    FILE *log;
} Run;

// Trains until the last step, or returns false with the reason for stopping short.
typedef bool (*TrainingLoop)(Run *, Error *);

// Runs `loop` in summary->dir, and leaves the log, the weights and run.json there, however the loop ends.
// `steps_after` counts the steps of the runs that will follow this one.
bool run_execute(RunSummary *, TrainingLoop loop, const Experiment *, const Settings *, const Recipe *,
                 const char *label, int64_t steps_after, Error *);

// Sends a step to the log, the summary and the progress display.
bool run_report(Run *, const StepReport *, Error *);

// From this call on, the first SIGINT, SIGTERM or SIGHUP only asks the run to stop, and a second ends the
// process.
void interrupts_catch(void);
bool interrupt_requested(void);
