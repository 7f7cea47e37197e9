#include "src/setup/resume.h"

#include "src/ranks/ranks.h"
#include "src/run/checkpoint_folder.h"
#include "src/train/checkpoint.h"

static bool check_flags(const Settings *s, Error *error) {
    if (s->overwrite) return BAD_INPUT(error, "give --resume or --overwrite, not both");
    if (*s->out && strcmp(path_absolute(s->out).text, path_absolute(s->resume).text) != 0)
        return BAD_INPUT(error,
                         "--resume goes on in its own folder; leave --out out, or copy the folder first");
    if (path_exists(path_join(s->resume, COMPARE_FILE).text))
        return BAD_INPUT(error, "%s holds a comparison; --resume takes the folder of one of its runs",
                         s->resume);
    if (!path_exists(path_join(s->resume, RUN_FILE).text) &&
        checkpoint_latest(s->resume, INT64_MAX) == NO_CHECKPOINT)
        return BAD_INPUT(error, "--resume %s: there is no run in that folder", s->resume);
    return true;
}

// Starting over would wipe the log of a run that may yet be rescued.
static bool find_checkpoint(Resume *r, int64_t *step, const char *folder, Error *error) {
    *step = checkpoint_latest_whole(folder, INT64_MAX, &r->point.damaged);
    if (*step != NO_CHECKPOINT || r->point.damaged == 0) return true;
    return BAD_INPUT(
        error, "every checkpoint in %s is damaged; remove its " CHECKPOINT_FOLDER " folder to start over",
        folder);
}

// Takes `saved` over.
static bool adopt(Resume *r, Settings *s, cJSON *saved, const char *path, Error *error) {
    const cJSON *about = json_member(saved, "about");
    const char *hash = cJSON_GetStringValue(json_member(about, "data_sha256"));
    if (hash) snprintf(r->data_sha256, sizeof r->data_sha256, "%s", hash);
    // The threads were a share of the cores among that many ranks.
    if (json_count(json_member(about, "ranks")) != ranks.count)
        cJSON_DeleteItemFromObjectCaseSensitive(saved, "threads");
    const char *recipe = cJSON_GetStringValue(json_member(saved, "recipe"));
    r->recipe_was_file |= recipe && recipe_names_file(recipe);
    if (r->recipe_was_file) cJSON_DeleteItemFromObjectCaseSensitive(saved, "recipe");
    settings_add_newer_keys(saved);
    const bool adopted = settings_adopt(s, saved, path, error);
    cJSON_Delete(saved);
    return adopted;
}

// run.json has the latest wishes, such as more steps. The checkpoint then has to agree with them.
static bool adopt_saved_settings(Resume *r, Settings *s, Error *error) {
    const Path path = path_join(s->resume, RUN_FILE);
    cJSON *run;
    if (json_read_object(&run, path.text, error)) {
        const cJSON *about = json_member(run, "about");
        const char *ended = cJSON_GetStringValue(json_member(about, "ended"));
        const bool done = ended && strcmp(ended, ending_name(STATUS_DONE)) == 0;
        const int64_t steps_done = json_count(json_member(about, "steps_done"));
        if (!adopt(r, s, run, path.text, error)) return false;
        r->point.had_ended = done;
        r->finished = done && steps_done >= s->train.steps &&
                      (steps_done > s->train.steps || !r->point.checkpoint.header ||
                       path_exists(path_join(s->resume, WEIGHTS_FILE).text));
    } else if (!r->point.checkpoint.header) {
        return false;
    }
    if (!r->point.checkpoint.header) return true;
    cJSON *saved = checkpoint_settings(&r->point.checkpoint);
    if (!saved)
        return BAD_INPUT(error, "%s is damaged: its settings are not valid", r->point.checkpoint.path.text);
    return adopt(r, s, saved, r->point.checkpoint.path.text, error);
}

bool resume_open(Resume *r, Settings *s, Error *error) {
    *r = (Resume){.lock = FOLDER_UNLOCKED};
    int64_t step = NO_CHECKPOINT;
    if (!ON_FIRST_RANK(check_flags(s, error) && folder_lock(&r->lock, s->resume, error) &&
                           find_checkpoint(r, &step, s->resume, error),
                       error))
        return false;
    ranks_share(&step, sizeof step, 0);
    const bool opened = step == NO_CHECKPOINT ? true
                                              : checkpoint_open(&r->point.checkpoint,
                                                                checkpoint_path(s->resume, step).text, error);
    return ranks_agree(opened && adopt_saved_settings(r, s, error), error);
}

bool resume_recipe(const Recipe **recipe, const Resume *r, Settings *s, Error *error) {
    if (!r->recipe_was_file) return recipe_find(recipe, s->recipe, error);
    const Path copy = path_join(path_absolute(s->resume).text, RECIPE_FILE);
    const char *saved = r->point.checkpoint.header ? checkpoint_recipe(&r->point.checkpoint) : NULL;
    const bool found =
        saved ? recipe_from_json(recipe, cJSON_Parse(saved), r->point.checkpoint.path.text, error)
              : recipe_find(recipe, copy.text, error);
    if (!found) return false;
    const Recipe *given = *recipe;
    if (settings_given(s, s->recipe) && !recipe_find(&given, s->recipe, error)) return false;
    snprintf(s->recipe, sizeof s->recipe, "%s", copy.text);
    if (cJSON_Compare(given->json, (*recipe)->json, true)) return true;
    return BAD_INPUT(error, "--recipe differs from the run's %s, and a resumed run cannot change it",
                     copy.text);
}

void resume_close(Resume *r) {
    safetensors_close(&r->point.checkpoint);
    folder_unlock(&r->lock);
}
