// Saves a run's checkpoints, and goes on from one after a stop or a spike.
#include <inttypes.h>

#include "src/ranks/ranks.h"
#include "src/run/checkpoint_folder.h"
#include "src/run/run.h"

static int64_t checkpoints_to_keep(const Run *run) {
    const int64_t wanted = run->arguments.options->checkpoint_keep;
    if (!run->arguments.train->spikes.rewind) return wanted;
    // A rewind needs one from before the newest. While the loss is bad, none may push the last good one out.
    return run->trainer.progress.bad_losses > 0 ? INT64_MAX : max_i64(wanted, 2);
}

bool run_checkpoint(Run *run, SaveMode mode, Error *error) {
    return saver_save(&run->saver, &run->trainer, run->arguments.record, run_folder(run),
                      checkpoints_to_keep(run), mode, error);
}

static bool resume_journal(Run *run, const ResumePoint *resume, Error *error) {
    const int64_t step = run->trainer.progress.step;
    // A finished run whose last checkpoint is gone has to be trained again. Its results are set aside.
    const bool redone = resume->had_ended && !resume->checkpoint.header;
    const Path weights = path_join(run_folder(run), WEIGHTS_FILE),
               aside = path_join(run_folder(run), UNDONE_WEIGHTS_FILE);
    if (redone && rename(weights.text, aside.text) == 0)
        fprintf(stderr, "resume  the earlier weights are now %s\n", aside.text);
    if (!journal_open(&run->journal, step, redone, error)) return false;

    char message[128] = "started over: there is no checkpoint yet";
    if (resume->checkpoint.header) snprintf(message, sizeof message, "resumed after step %" PRId64, step);
    fprintf(stderr, "resume  %s\n", message);
    return checkpoints_drop_after(run_folder(run), step, error) &&
           journal_event(&run->journal, error, step, "resume", "%s%s", message,
                         resume->damaged ? ", since the later checkpoints are damaged" : "");
}

bool run_load_start(Run *run, Error *error) {
    Trainer *t = &run->trainer;
    const ResumePoint *resume = run->arguments.resume;
    const bool has_checkpoint = resume && resume->checkpoint.header;
    const bool loaded = has_checkpoint ? checkpoint_load(t, &resume->checkpoint, error)
                                       : trainer_initialize_weights(t, error);
    if (!loaded) return false;
    if (t->progress.step > t->options->steps)
        return BAD_INPUT(error, "--steps %" PRId64 " is fewer than the %" PRId64 " that the run has done",
                         t->options->steps, t->progress.step);
    if (!ON_FIRST_RANK(resume ? resume_journal(run, resume, error)
                              : journal_open(&run->journal, 0, false, error),
                       error))
        return false;
    if (has_checkpoint || !t->options->spikes.rewind) return true;
    return run_checkpoint(run, SAVE_BEHIND_TRAINING, error); // An early spike needs somewhere to go back to.
}

// If every checkpoint is too recent to be sure of, the oldest is the best hope.
static int64_t rewind_target(const Run *run) {
    const TrainingProgress *progress = &run->trainer.progress;
    const int64_t last_good = progress_last_good_step(progress);
    int damaged = 0;
    int64_t target = checkpoint_latest_whole(run_folder(run), last_good, &damaged);
    for (int64_t step = last_good + 1; target == NO_CHECKPOINT && step < progress->step; step++)
        if (checkpoint_latest(run_folder(run), step) == step)
            target = checkpoint_latest_whole(run_folder(run), step, &damaged);
    return target;
}

static bool load_for_rewind(Run *run, int64_t step, double *lr_factor, Error *error) {
    Safetensors file;
    const bool loaded =
        ranks_agree(checkpoint_open(&file, checkpoint_path(run_folder(run), step).text, error), error) &&
        checkpoint_rewind(&run->trainer, &file, run->arguments.options->rewind_lr_factor, lr_factor, error);
    safetensors_close(&file);
    return loaded;
}

static bool record_rewind(Run *run, int64_t from, int64_t to, const char *message, Error *error) {
    progress_bar_note(&run->display.bar, message);
    return journal_event(&run->journal, error, from, "rewind", "%s", message) &&
           checkpoints_drop_after(run_folder(run), to, error) && journal_open(&run->journal, to, true, error);
}

bool run_rewind(Run *run, double bad_loss, Error *error) {
    const TrainingProgress before = run->trainer.progress;
    const int64_t max_rewinds = run->arguments.options->max_rewinds;
    char cause[96], message[256];
    snprintf(cause, sizeof cause,
             isfinite(bad_loss) ? "the loss jumped to %.4g from about %.4g" : "the loss stays at %g",
             bad_loss, before.usual_loss);
    if (!saver_wait(&run->saver, error)) return false;
    int64_t target = ranks_leads() && before.rewinds < max_rewinds ? rewind_target(run) : NO_CHECKPOINT;
    ranks_share(&target, sizeof target, 0);
    if (target == NO_CHECKPOINT)
        return FAIL(error, STATUS_SAFEGUARD, "stopped at step %" PRId64 ": %s, and %s", before.step, cause,
                    before.rewinds < max_rewinds
                        ? "no whole checkpoint is left to rewind to"
                        : "the rewinds are used up (--max-rewinds); try a lower --lr");
    double lr_factor = 1;
    if (!load_for_rewind(run, target, &lr_factor, error)) return false;
    snprintf(message, sizeof message,
             "%s; rewind %" PRId64 " of %" PRId64 " goes back to step %" PRId64
             ", with another data order and %.3g of the learning rate",
             cause, before.rewinds + 1, max_rewinds, target, lr_factor);
    // The checkpoint is saved again with the rewind in it, so that a resumed run knows of it.
    return ON_FIRST_RANK(record_rewind(run, before.step, target, message, error), error) &&
           run_checkpoint(run, SAVE_BEHIND_TRAINING, error);
}
