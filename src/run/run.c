#include "src/run/run.h"

#include <inttypes.h>

#include "src/ranks/ranks.h"

static bool record_step(Run *run, const StepReport *report, Error *error) {
    const StepRecord *r = &report->record;
    progress_show(&run->progress, report);
    return journal_step(&run->journal, report, error) &&
           (!r->skipped || journal_event(&run->journal, error, report->step, "skip",
                                         "skipped the update: %" PRIu64 " infinite and %" PRIu64
                                         " NaN gradients at loss scale %.10g",
                                         r->gradients.infinities, r->gradients.nans, r->loss_scale));
}

static bool record_alarm(Run *run, const Alarm *alarm, Error *error) {
    progress_bar_note(&run->progress, alarm_line(alarm).text);
    return journal_alarm(&run->journal, alarm, error);
}

bool run_report(Run *run, const StepReport *report, Error *error) {
    const Alarms *alarms = &run->watch.alarms;
    int known = alarms->count;
    bool done = ON_FIRST_RANK(record_step(run, report, error) && saver_check(&run->saver, error), error) &&
                monitor_step(&run->watch, report, error);
    for (; done && known < alarms->count; known++)
        done = ON_FIRST_RANK(record_alarm(run, &alarms->items[known], error), error);
    return done;
}

static bool write_run_file(const Run *run, const RunArguments *order, const Error *ending, Error *error) {
    return ON_FIRST_RANK(folder_write_run(run->journal.summary, order->experiment, order->settings,
                                          order->recipe, run->trainer.progress.step, ending, error),
                         error);
}

// A failure of the system is the ending to report, and the first one is its cause.
static void note_failure(Error *ending, const Error *failure) {
    if (ending->status != STATUS_SYSTEM) *ending = *failure;
}

// Leaves `ending` as it is if all goes well.
static void train_and_save(Run *run, const RunArguments *order, Error *ending) {
    Trainer *t = &run->trainer;
    run->progress = progress_bar_begin(order->label, order->settings->steps, order->steps_after);
    ranks_share(&run->journal.summary->alarms, sizeof(Alarms), 0);
    if (monitor_begin(&run->watch, t, &run->journal.summary->alarms, ending)) order->loop(run, ending);
    monitor_end(&run->watch);
    if (ranks_leads()) progress_bar_end(&run->progress);
    Error failure;
    if (!trainer_wait(t, &failure) ||
        !weights_save(path_join(run->journal.summary->dir.text, WEIGHTS_FILE).text, &t->master,
                      &t->model.config, &t->experiment->vocabulary, &failure))
        note_failure(ending, &failure);
}

bool run_execute(RunSummary *summary, const RunArguments *order, Error *error) {
    Error ending = {STATUS_DONE, ""}, failure;
    Run run = {.journal.summary = summary};
    // A new run is on record from the start. A resumed one stays as it was unless it really goes on.
    bool on_record = !order->resume && write_run_file(&run, order, NULL, &ending);
    if (on_record || order->resume) {
        if (trainer_open(&run.trainer, order->experiment, order->settings, order->recipe, &ending)) {
            if (ranks_leads()) trainer_announce(&run.trainer);
            if (run_start(&run, order->resume, &ending) &&
                (on_record || (on_record = write_run_file(&run, order, NULL, &ending))))
                train_and_save(&run, order, &ending);
        }
        if (!saver_close(&run.saver, &failure)) note_failure(&ending, &failure);
        journal_close(&run.journal);
        trainer_close(&run.trainer);
    }
    if (on_record && !write_run_file(&run, order, &ending, &failure)) note_failure(&ending, &failure);
    *error = ending;
    summary->status = ending.status;
    return ending.status == STATUS_DONE;
}
