// One run from its first file to its last. The loop in between is in train_gpt.c.
// Every function here is collective, and has the same result on all ranks.
#pragma once

#include "src/base/progress_bar.h"
#include "src/diagnose/monitor.h"
#include "src/report/journal.h"
#include "src/run/checkpoint_saver.h"
#include "src/setup/resume.h"

typedef struct {
    Trainer trainer;
    Journal journal;
    ProgressBar progress;
    Monitor watch;
    Saver saver;
} Run;

// Trains until the last step, or returns false with the reason for stopping short.
typedef bool (*TrainingLoop)(Run *, Error *);

typedef struct {
    TrainingLoop loop;
    const Experiment *experiment;
    const Settings *settings;
    const Recipe *recipe;
    const Resume *resume; // or NULL
    const char *label;
    int64_t steps_after; // of the runs that will follow this one
} RunArguments;

// Runs the loop in summary->dir, and leaves the log, the weights and run.json there, however the loop ends.
bool run_execute(RunSummary *, const RunArguments *, Error *);

// Sends a step, and any alarm that it raises, to the journal and the progress display. It also fails once a
// save behind the training has.
bool run_report(Run *, const StepReport *, Error *);

// recovery.c

// Saves the step that was finished last, and then prunes the older checkpoints.
bool run_checkpoint(Run *, SaveMode, Error *);
// Goes back to the last good checkpoint, or stops the run if the rewinds are used up.
bool run_rewind(Run *, double bad_loss, Error *);
// Loads the resumed checkpoint, or the first weights, and brings the folder into line with that step.
bool run_start(Run *, const Resume *, Error *);
