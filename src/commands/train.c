#include "src/commands/commands.h"
#include "src/results_table.h"
#include "src/run_folder.h"

static bool train(const Experiment *e, const Settings *s, const Recipe *recipe, TrainingLoop loop,
                  Error *error) {
    RunSummary summary = summary_begin(recipe->name, s->loss_shrink, s->seed);
    if (!trainer_check_memory(e, s, recipe, error) || !folder_claim(&summary.dir, s, e, recipe->name, error))
        return false;
    experiment_announce(e, s);
    fprintf(stderr, "out     %s\n", summary.dir.text);
    interrupts_catch();
    const bool done = run_execute(&summary, loop, e, s, recipe, recipe->name, 0, error);
    if (s->json)
        json_print(summary_to_json(&summary));
    else if (summary.steps > 0)
        results_table_print(&summary, NULL, 1);
    return done;
}

bool command_train(Settings *s, TrainingLoop loop, Error *error) {
    const Recipe *recipe;
    if (!recipe_find(&recipe, s->recipe, error) || !settings_resolve(s, recipe->loss_scaler, error))
        return false;
    snprintf(s->recipe, sizeof s->recipe, "%s", recipe->name);
    Experiment experiment;
    const bool done = experiment_open(&experiment, s, error) && train(&experiment, s, recipe, loop, error);
    experiment_close(&experiment);
    return done;
}
