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

// This also takes the backslash off a comma in a file's name.
static bool next_name(const char **cursor, Text name) {
    if (!list_next(cursor, name)) return false;
    for (char *at = name; (at = strstr(at, "\\,")); at++) memmove(at, at + 1, strlen(at));
    return true;
}

bool recipe_list_add_all(RecipeList *list, const char *names, Error *error) {
    Text item;
    for (const char *cursor = names; next_name(&cursor, item);)
        if (!recipe_list_add(list, item, error)) return false;
    return true;
}

void recipe_list_record(cJSON *about, const RecipeList *list, const char *names) {
    cJSON *files = cJSON_AddObjectToObject(about, FILES_KEY);
    Text item;
    for (const Recipe *const *recipe = list->items; next_name(&names, item); recipe++)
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

bool recipe_list_parse(RecipeList *list, Settings *s, Error *error) {
    *list = (RecipeList){0};
    bool single;
    if (!settings_single_wins(&single, s, s->recipe, s->recipes, "--recipe or --recipes", error))
        return false;
    if (single) {
        snprintf(s->recipes, sizeof s->recipes, "%s",
                 recipe_from_name(s->recipe) != recipe_fp32() ? "fp32," : "");
        text_append(s->recipes, s->recipe, ",");
    }
    const bool named_anew = single || settings_source(s, s->recipes) > s->recorded_by;
    if (!path_is_file(s->record_path.text) || (named_anew && !*s->resume))
        return recipe_list_add_all(list, s->recipes, error);
    cJSON *record = NULL;
    bool added = json_read_object(&record, s->record_path.text, error);
    const cJSON *files = json_member(json_member(record, "about"), FILES_KEY);
    Text item;
    for (const char *cursor = s->recipes; added && next_name(&cursor, item);)
        added = add_recorded(list, item, json_member(files, item), named_anew, s->record_path.text, error);
    cJSON_Delete(record);
    return added;
}
