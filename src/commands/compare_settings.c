// Works out which runs a comparison has, and checks them all before the first one starts.
#include <inttypes.h>

#include "src/base/point.h"
#include "src/commands/compare.h"
#include "src/ranks/ranks.h"
#include "src/setup/branch.h"

enum { MAX_RUNS = 1 << 20 };

static bool parse_shrinks(Comparison *c, Settings *s, Error *error) {
    bool single;
    if (!settings_single_wins(&single, s, &s->train.loss_shrink, s->shrinks, "--loss-shrink or --shrinks",
                              error))
        return false;
    if (single) snprintf(s->shrinks, sizeof s->shrinks, "%.15g", s->train.loss_shrink);
    Text item;
    for (const char *cursor = s->shrinks; list_next(&cursor, item);) {
        double shrink;
        if (!settings_parse_item(&shrink, s, &s->train.loss_shrink, item, "--shrinks", error)) return false;
        for (int i = 0; i < c->shrink_count; i++)
            if ((float)c->shrinks[i] == (float)shrink)
                return BAD_INPUT(error, "--shrinks names %g twice", shrink);
        if (*s->branch && !*s->resume && shrink != s->train.loss_shrink)
            return BAD_INPUT(error, "a branch keeps its run's loss shrink of %g, and takes no other",
                             s->train.loss_shrink);
        if (c->shrink_count == MAX_ITEMS)
            return BAD_INPUT(error, "--shrinks takes at most %d items", MAX_ITEMS);
        c->shrinks[c->shrink_count++] = shrink;
    }
    return true;
}

// More steps or seeds extend a comparison. Anything less, or other lists, would not match its finished runs.
static bool check_extends(const Settings *s, const cJSON *record, Error *error) {
    const char *flag = NULL;
    if (strcmp(s->recipes, json_text(record, "recipes")) != 0) flag = "recipes";
    if (strcmp(s->shrinks, json_text(record, "shrinks")) != 0) flag = "shrinks";
    if (*s->sweep && !cJSON_IsArray(json_member(record, "sweep")))
        return BAD_INPUT(error, "%s has no --sweep, and a resumed comparison cannot change that", s->resume);
    if (flag)
        return BAD_INPUT(
            error, "the %s differ from the \"%.200s\" of %s, and a resumed comparison cannot change them",
            flag, json_text(record, flag), s->resume);
    if (s->train.steps < json_count(json_member(record, "steps"))) flag = "steps";
    if (s->seeds < json_count(json_member(record, "seeds"))) flag = "seeds";
    if (flag)
        return BAD_INPUT(error,
                         "--%s is fewer than the %" PRId64 " of %s, and a resumed comparison can only grow",
                         flag, json_count(json_member(record, flag)), s->resume);
    return true;
}

// Unless the recipes are named, the run's own is among them.
static bool open_branch(Comparison *c, Settings *s, Error *error) {
    const Path own_link = path_join(s->resume, BRANCH_FILE);
    if (*s->resume && !path_exists(s->branch) && path_exists(own_link.text))
        memcpy(s->branch, own_link.text, sizeof s->branch);
    if (!branch_open(&c->branch, s, error)) return false;
    if (settings_given(s, s->recipes) || settings_given(s, s->recipe)) return true;
    const Recipe *own;
    Text name;
    if (!branch_recipe(&own, name, &c->branch, error)) return false;
    if (!own->from_file || path_exists(name)) recipe_names_include(s->recipes, name);
    return true;
}

bool comparison_settle(Comparison *c, Settings *s, Error *error) {
    cJSON *record = NULL;
    const bool settled = (!*s->resume || resume_open_comparison(&c->resume, &record, s, error)) &&
                         (!*s->branch || open_branch(c, s, error)) &&
                         ranks_agree(recipe_list_parse(&c->recipes, s, error), error) &&
                         recipe_list_find_baseline(&c->baseline, &c->recipes, s, error) &&
                         sweep_parse(&c->sweep, s, error) && parse_shrinks(c, s, error) &&
                         (!record || check_extends(s, record, error));
    cJSON_Delete(record);
    if (!settled) return false;
    const int64_t total = s->seeds * c->recipes.count * c->shrink_count * c->sweep.count;
    if (total > MAX_RUNS)
        return BAD_INPUT(error, "a comparison has at most %d runs, not %" PRId64, MAX_RUNS, total);
    c->seeds = (int)s->seeds;
    c->total = (int)total;
    return true;
}

bool comparison_open_point(Comparison *c, const cJSON *point, Error *error) {
    Settings *s = &c->point_settings;
    inputs_close(&c->inputs);
    c->point = NULL;
    *s = *c->settings;
    sweep_apply(s, point);
    if ((*s->branch && !branch_adopt_settings(s, &c->branch, error)) ||
        !settings_resolve(s, c->recipes.features, error) ||
        !inputs_open_for_training(&c->inputs, s, NULL, &c->branch, error))
        return false;
    c->point = point;
    return true;
}

static bool check_recipes(const Comparison *c, Error *error) {
    enum { ROW_AS_JSON = 4096 };
    const Settings *s = &c->point_settings;
    const MemoryNeed rows = {c->total * (int64_t)(sizeof(RunSummary) + sizeof(Judgement) + ROW_AS_JSON),
                             "lower --seeds"};
    for (int i = 0; i < c->recipes.count; i++)
        if (!trainer_check(&c->inputs, &s->train, c->recipes.items[i],
                           *s->resume ? FOR_STORED_MODEL : FOR_NEW_RUN, rows, error))
            return false;
    return true;
}

// `shared` gathers the members of several objects. One on which they disagree becomes null.
static void keep_agreed(cJSON *shared, const cJSON *other) {
    for (const cJSON *member = other->child; member; member = member->next) {
        cJSON *known = json_member(shared, member->string);
        if (!known)
            cJSON_AddItemToObject(shared, member->string, cJSON_Duplicate(member, true));
        else if (cJSON_IsObject(known))
            keep_agreed(known, member);
        else if (!cJSON_Compare(known, member, true))
            cJSON_ReplaceItemInObjectCaseSensitive(shared, member->string, cJSON_CreateNull());
    }
}

static bool check_point(Comparison *c, const cJSON *point, Error *error) {
    if (comparison_open_point(c, point, error) && check_recipes(c, error)) return true;
    if (!point->child) return false;
    const Error cause = *error;
    return FAIL(error, cause.status, "at%.500s: %.5000s", point_words(point).text + 1, cause.message);
}

bool comparison_check_points(Comparison *c, cJSON **record, Error *error) {
    *record = cJSON_CreateObject();
    for (int i = c->sweep.count - 1; i >= 0; i--) {
        if (!check_point(c, c->sweep.points[i], error)) return false;
        cJSON *own = inputs_record(&c->inputs, &c->point_settings, c->recipes.features);
        keep_agreed(*record, own);
        cJSON_Delete(own);
    }
    for (const cJSON *axis = c->sweep.axes->child; axis; axis = axis->next)
        cJSON_DeleteItemFromObjectCaseSensitive(*record, axis->string);
    recipe_list_record(json_member(*record, "about"), &c->recipes, c->settings->recipes);
    return true;
}
