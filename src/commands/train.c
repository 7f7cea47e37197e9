#include "src/commands/commands.h"
#include "src/ranks/interrupts.h"
#include "src/ranks/ranks.h"
#include "src/report/results_table.h"

static void print_summary(const RunSummary *summary, const Settings *s) {
    if (!ranks_leads()) return;
    if (s->json)
        json_print(summary_to_json(summary));
    else if (summary->steps > 0)
        results_table_print(summary, NULL, 1);
}

static bool report_finished(RunSummary *summary, const Settings *s) {
    if (!ranks_leads()) return true;
    journal_read_summary(summary);
    fprintf(stderr, "resume  nothing to do: the run has finished; a larger --steps extends it\n");
    print_summary(summary, s);
    return true;
}

static bool train(RunSummary *summary, const RunArguments *order, Error *error) {
    const Experiment *e = order->experiment;
    const Settings *s = order->settings;
    FolderLock lock = FOLDER_UNLOCKED;
    interrupts_catch();
    bool done = trainer_check_memory(e, s, order->recipe, error) &&
                (order->resume || folder_claim(&summary->dir, &lock, s, e, order->recipe->name, error));
    if (done) {
        experiment_announce(e, s, summary->dir.text);
        done = run_execute(summary, order, error);
        print_summary(summary, s);
    }
    folder_unlock(&lock);
    return done;
}

static bool open_and_train(Settings *s, TrainingLoop loop, const Resume *resume, Error *error) {
    const Recipe *recipe;
    const bool found =
        resume ? resume_recipe(&recipe, resume, s, error) : recipe_find(&recipe, s->recipe, error);
    if (!ranks_agree(found, error) || !found || !settings_resolve(s, recipe->features, error)) return false;
    RunSummary summary = summary_begin(recipe->name, s->loss_shrink, s->seed);
    if (resume) summary.dir = path_absolute(s->resume);
    // A finished run needs neither its data nor its device, unless other data is named, which is refused.
    if (resume && resume->finished && settings_source(s, s->data) != FROM_FLAG)
        return report_finished(&summary, s);

    Experiment experiment;
    const RunArguments order = {loop, &experiment, s, recipe, resume, recipe->name, 0};
    const Past past = {resume && resume->checkpoint.header ? &resume->checkpoint : NULL,
                       resume ? resume->data_sha256 : ""};
    const bool done =
        experiment_open(&experiment, s, &past, error) &&
        (resume && resume->finished ? report_finished(&summary, s) : train(&summary, &order, error));
    experiment_close(&experiment);
    return done;
}

bool command_train(Settings *s, TrainingLoop loop, Error *error) {
    const Recipe *named = recipe_from_name(s->recipe);
    if (named) snprintf(s->recipe, sizeof s->recipe, "%s", named->name); // in its own spelling
    if (!*s->resume) return open_and_train(s, loop, NULL, error);
    Resume resume;
    const bool done = resume_open(&resume, s, error) && open_and_train(s, loop, &resume, error);
    resume_close(&resume);
    return done;
}
