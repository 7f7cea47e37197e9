// A run's checkpoints in use: saving them, and going on from one after a stop or a spike.
#include <inttypes.h>

#include "src/ranks/ranks.h"
#include "src/run/checkpoint_folder.h"
#include "src/run/run.h"
#include "src/train/checkpoint.h"

static const char *folder_of(const Run *run) { return run->journal.summary->dir.text; }

bool run_checkpoint(Run *run, SaveMode mode, Error *error) {
    const Trainer *t = &run->trainer;
    // A rewind needs one from before the newest. While the loss is bad, none may push the last good one out.
    const int64_t kept = t->progress.bad_losses > 0 && t->settings->rewind_on_spike
                             ? INT64_MAX
                             : max_i64(t->settings->checkpoint_keep, 1 + t->settings->rewind_on_spike);
    return saver_save(&run->saver, t, folder_of(run), kept, mode, error);
}

static bool note_resume(Run *run, const Resume *resume, Error *error) {
    const int64_t step = run->trainer.progress.step;
    char message[128];
    snprintf(message, sizeof message,
             resume->checkpoint.header ? "resumed after step %" PRId64
                                       : "started over: there is no checkpoint yet",
             step);
    fprintf(stderr, "resume  %s\n", message);
    return checkpoints_drop_after(folder_of(run), step, error) &&
           journal_event(&run->journal, error, step, "resume", "%s%s", message,
                         resume->damaged ? ", since the later checkpoints are damaged" : "");
}

// A finished run whose last checkpoint is gone has to be trained again. Its results are set aside, not
// replaced.
static bool open_journal(Run *run, const Resume *resume, Error *error) {
    const bool redone = resume && resume->had_ended && !resume->checkpoint.header;
    const Path weights = path_join(folder_of(run), WEIGHTS_FILE),
               aside = path_join(folder_of(run), UNDONE_WEIGHTS_FILE);
    if (redone && rename(weights.text, aside.text) == 0)
        fprintf(stderr, "resume  the earlier weights are now %s\n", aside.text);
    return journal_open(&run->journal, run->trainer.progress.step, redone, error);
}

bool run_start(Run *run, const Resume *resume, Error *error) {
    Trainer *t = &run->trainer;
    const bool has_checkpoint = resume && resume->checkpoint.header;
    if (!(has_checkpoint ? checkpoint_load(t, &resume->checkpoint, error)
                         : trainer_initialize_weights(t, error)))
        return false;
    if (t->progress.step > t->settings->steps)
        return BAD_INPUT(error, "--steps %" PRId64 " is fewer than the %" PRId64 " that the run has done",
                         t->settings->steps, t->progress.step);
    if (!ON_FIRST_RANK(open_journal(run, resume, error) && (!resume || note_resume(run, resume, error)),
                       error))
        return false;
    return has_checkpoint || !t->settings->rewind_on_spike ||
           run_checkpoint(run, SAVE_BEHIND_TRAINING, error); // somewhere to go back to
}

// If every checkpoint is too recent to be sure of, the oldest is the best hope.
static int64_t rewind_target(const Run *run) {
    const TrainingProgress *progress = &run->trainer.progress;
    int damaged = 0;
    int64_t target = checkpoint_latest_whole(folder_of(run), progress_last_good_step(progress), &damaged);
    for (int64_t step = progress_last_good_step(progress) + 1;
         target == NO_CHECKPOINT && step < progress->step; step++)
        if (checkpoint_latest(folder_of(run), step) == step)
            target = checkpoint_latest_whole(folder_of(run), step, &damaged);
    return target;
}

static bool load_step(Run *run, int64_t step, Error *error) {
    Safetensors file;
    const bool loaded =
        ranks_agree(checkpoint_open(&file, checkpoint_path(folder_of(run), step).text, error), error) &&
        checkpoint_load(&run->trainer, &file, error);
    safetensors_close(&file);
    return loaded;
}

bool run_rewind(Run *run, double bad_loss, Error *error) {
    Trainer *t = &run->trainer;
    Backend *backend = t->backend;
    const Settings *s = t->settings;
    const TrainingProgress lost = t->progress;
    char cause[96], message[256];
    snprintf(cause, sizeof cause,
             isfinite(bad_loss) ? "the loss jumped to %.4g from about %.4g" : "the loss stays at %g",
             bad_loss, lost.usual_loss);
    if (!saver_wait(&run->saver, error)) return false;
    int64_t target = ranks_leads() && lost.rewinds < s->max_rewinds ? rewind_target(run) : NO_CHECKPOINT;
    ranks_share(&target, sizeof target, 0);
    if (target == NO_CHECKPOINT)
        return FAIL(error, STATUS_SAFEGUARD, "stopped at step %" PRId64 ": %s, and %s", lost.step, cause,
                    lost.rewinds < s->max_rewinds
                        ? "no whole checkpoint is left to rewind to"
                        : "the rewinds are used up (--max-rewinds); try a lower --lr");

    double lr_factor, *on_device = &t->model.state.step->lr_factor;
    if (!backend->download(backend, &lr_factor, on_device, sizeof lr_factor, error))
        return ranks_abort(error);
    if (!load_step(run, target, error)) return false;
    lr_factor *= s->rewind_lr_factor;
    backend->upload(backend, on_device, &lr_factor, sizeof lr_factor);
    t->progress.rewinds = lost.rewinds + 1;
    t->progress.rewound_from = max_i64(lost.step, lost.rewound_from);

    snprintf(message, sizeof message,
             "%s; rewind %" PRId64 " of %" PRId64 " goes back to step %" PRId64
             ", with another data order and %.3g of the learning rate",
             cause, t->progress.rewinds, s->max_rewinds, target, lr_factor);
    if (ranks_leads()) progress_bar_note(&run->progress, message);
    // The checkpoint is saved again with the rewind in it, so that a resumed run knows of it.
    return ON_FIRST_RANK(journal_event(&run->journal, error, lost.step, "rewind", "%s", message) &&
                             checkpoints_drop_after(folder_of(run), target, error) &&
                             journal_open(&run->journal, target, true, error),
                         error) &&
           run_checkpoint(run, SAVE_BEHIND_TRAINING, error);
}
