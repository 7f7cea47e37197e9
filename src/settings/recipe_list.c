#include "src/settings/recipe_list.h"

bool recipe_list_add(RecipeList *list, const char *name, Error *error) {
    const Recipe *recipe;
    if (!recipe_find(&recipe, name, error)) return false;
    for (int i = 0; i < list->count; i++)
        if (strcmp(list->items[i]->name, recipe->name) == 0)
            return BAD_INPUT(error, "--recipes names %s twice", recipe->name);
    if (list->count == MAX_ITEMS) return BAD_INPUT(error, "--recipes takes at most %d items", MAX_ITEMS);
    list->items[list->count++] = recipe;
    list->features |= recipe->features;
    return true;
}

bool recipe_list_add_all(RecipeList *list, const char *names, Error *error) {
    Text item;
    for (const char *cursor = names; list_next(&cursor, item);)
        if (!recipe_list_add(list, item, error)) return false;
    return true;
}

bool recipe_list_parse(RecipeList *list, Settings *s, Error *error) {
    *list = (RecipeList){0};
    bool single;
    if (!settings_single_wins(&single, s, s->recipe, s->recipes, "--recipe or --recipes", error))
        return false;
    if (single)
        snprintf(s->recipes, sizeof s->recipes, "%s%.*s",
                 recipe_from_name(s->recipe) != recipe_fp32() ? "fp32," : "", PATH_SIZE - 8, s->recipe);
    return recipe_list_add_all(list, s->recipes, error);
}
