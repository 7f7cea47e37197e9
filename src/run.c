#include "src/run.h"

#include <signal.h>
#include <stdatomic.h>

#include "src/run_folder.h"

static atomic_bool interrupted;

static void note_interrupt(int number) {
    (void)number;
    interrupted = true;
}

void interrupts_catch(void) {
    const struct sigaction action = {.sa_handler = note_interrupt,
                                     .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, NULL); // unless under nohup
    signal(SIGPIPE, SIG_IGN); // a reader of the progress that has gone is no reason to lose the run
    signal(SIGXFSZ, SIG_IGN); // a file-size limit is then a failed write, like a full disk
}

bool interrupt_requested(void) { return interrupted; }

bool run_report(Run *run, const StepReport *report, Error *error) {
    summary_add(run->summary, report);
    progress_show(&run->progress, report);
    return json_write_line(run->log, step_report_to_json(report)) ||
           write_failed(path_join(run->summary->dir.text, LOG_FILE).text, error);
}

// Leaves `ending` as it is if all goes well.
static void train_and_save(Run *run, TrainingLoop loop, Error *ending) {
    const Trainer *t = &run->trainer;
    const Path log = path_join(run->summary->dir.text, LOG_FILE),
               weights = path_join(run->summary->dir.text, WEIGHTS_FILE);
    run->log = fopen(log.text, "w");
    if (!run->log) {
        write_failed(log.text, ending);
        return;
    }
    loop(run, ending);
    progress_end(&run->progress);
    fclose(run->log); // every line has been flushed and checked
    Error unsaved;
    if (!weights_save(weights.text, t->backend, t->model.weights, &t->model.config,
                      &t->experiment->vocabulary, &unsaved) &&
        ending->status != STATUS_SYSTEM)
        *ending = unsaved;
}

bool run_execute(RunSummary *summary, TrainingLoop loop, const Experiment *e, const Settings *s,
                 const Recipe *recipe, const char *label, int64_t steps_after, Error *error) {
    Error ending = {STATUS_DONE, ""};
    if (folder_write_run(summary, e, s, recipe->loss_scaler, NULL, &ending)) {
        Run run = {.summary = summary};
        if (trainer_open(&run.trainer, e, s, recipe, &ending)) {
            run.progress = progress_begin(label, s->steps, steps_after);
            train_and_save(&run, loop, &ending);
        }
        trainer_close(&run.trainer);
        if (!folder_write_run(summary, e, s, recipe->loss_scaler, &ending, error) &&
            ending.status != STATUS_SYSTEM)
            ending = *error;
    }
    *error = ending;
    summary->status = ending.status;
    return ending.status == STATUS_DONE;
}
