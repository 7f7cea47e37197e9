#include "src/settings/recipe_list.h"

#define FILES_KEY "recipe_files"

static bool append(RecipeList *list, const Recipe *recipe, Error *error) {
    for (int i = 0; i < list->count; i++)
        if (strcmp(list->items[i]->name, recipe->name) == 0)
            return BAD_INPUT(error, "--recipes names %s twice", recipe->name);
    if (list->count == MAX_ITEMS) return BAD_INPUT(error, "--recipes takes at most %d items", MAX_ITEMS);
    list->items[list->count++] = recipe;
    list->features |= recipe->features;
    return true;
}

bool recipe_list_add(RecipeList *list, const char *name, Error *error) {
    const Recipe *recipe;
    return recipe_find(&recipe, name, error) && append(list, recipe, error);
}

bool recipe_list_add_all(RecipeList *list, const char *names, Error *error) {
    Text item;
    for (const char *cursor = names; list_next_name(&cursor, item);)
        if (!recipe_list_add(list, item, error)) return false;
    return true;
}

void recipe_list_record(cJSON *about, const RecipeList *list, const char *names) {
    cJSON *files = cJSON_AddObjectToObject(about, FILES_KEY);
    Text item;
    for (const Recipe *const *recipe = list->items; list_next_name(&names, item); recipe++)
        if ((*recipe)->from_file) cJSON_AddItemToObject(files, item, cJSON_Duplicate((*recipe)->json, true));
}

// The record's copy of a recipe file stands in for the file. A file that is named anew has to agree with it.
static bool add_recorded(RecipeList *list, const char *name, const cJSON *copy, bool named_anew,
                         const char *record, Error *error) {
    const Recipe *recorded, *named;
    if (!copy) return recipe_list_add(list, name, error);
    if (!recipe_from_json(&recorded, cJSON_Duplicate(copy, true), record, error)) return false;
    if (named_anew && !recipe_find(&named, name, error)) return false;
    if (named_anew && !cJSON_Compare(named->json, recorded->json, true))
        return BAD_INPUT(error, "%s differs from its copy in %s, and a resumed comparison cannot change it",
                         name, record);
    return append(list, recorded, error);
}

// A built-in recipe has several spellings, and a file several paths.
static bool name_the_same(const char *a, const char *b) {
    if (!recipe_names_file(a)) return recipe_from_name(a) && recipe_from_name(a) == recipe_from_name(b);
    return strcmp(path_absolute(a).text, path_absolute(b).text) == 0;
}

static int place_in(const char *names, const char *name) {
    Text item;
    for (int place = 0; list_next_name(&names, item); place++)
        if (name_the_same(item, name)) return place;
    return -1;
}

void recipe_names_include(Text names, const char *name) {
    if (place_in(names, name) >= 0) return;
    Text all = "";
    if (text_append(all, name, ",") && text_append(all, ",", "") && text_append(all, names, ""))
        memcpy(names, all, sizeof all);
}

static const char *baseline_of(const Settings *s) { return *s->baseline ? s->baseline : "fp32"; }

bool recipe_list_find_baseline(int *place, const RecipeList *list, const Settings *s, Error *error) {
    *place = place_in(s->recipes, baseline_of(s));
    for (int i = 0; i < list->count; i++)
        if (strcmp(list->items[i]->name, s->baseline) == 0) *place = i;
    if (*place >= 0 || !*s->baseline) return true;
    return BAD_INPUT(error,
                     "--baseline %.100s is no built-in recipe, no file, and not the name of one of --recipes",
                     s->baseline);
}

bool recipe_list_parse(RecipeList *list, Settings *s, Error *error) {
    *list = (RecipeList){0};
    bool single;
    if (!settings_single_wins(&single, s, s->recipe, s->recipes, "--recipe or --recipes", error))
        return false;
    if (single) {
        *s->recipes = '\0';
        text_append(s->recipes, s->recipe, ",");
    }
    if ((single && !*s->baseline) || recipe_from_name(s->baseline) || recipe_names_file(s->baseline))
        recipe_names_include(s->recipes, baseline_of(s));
    const bool named_anew = single || settings_source(s, s->recipes) > s->recorded_by;
    if (!path_is_file(s->record_path.text) || (named_anew && !*s->resume))
        return recipe_list_add_all(list, s->recipes, error);
    cJSON *record = NULL;
    bool added = json_read_object(&record, s->record_path.text, error);
    const cJSON *files = json_member(json_member(record, "about"), FILES_KEY);
    Text item;
    for (const char *cursor = s->recipes; added && list_next_name(&cursor, item);)
        added = add_recorded(list, item, json_member(files, item), named_anew, s->record_path.text, error);
    cJSON_Delete(record);
    return added;
}
