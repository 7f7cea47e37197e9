#include "src/settings/recipe_list.h"

bool recipe_list_parse(RecipeList *list, Settings *s, Error *error) {
    *list = (RecipeList){0};
    bool single;
    const Recipe *recipe;
    if (!settings_single_wins(&single, s, s->recipe, s->recipes, "--recipe or --recipes", error))
        return false;
    if (single)
        snprintf(s->recipes, sizeof s->recipes, "%s%.*s",
                 recipe_from_name(s->recipe) != recipe_from_name(BASELINE) ? BASELINE "," : "", PATH_SIZE - 8,
                 s->recipe);
    Text item;
    for (const char *cursor = s->recipes; list_next(&cursor, item);) {
        if (!recipe_find(&recipe, item, error)) return false;
        for (int i = 0; i < list->count; i++)
            if (strcmp(list->items[i]->name, recipe->name) == 0)
                return BAD_INPUT(error, "--recipes names %s twice", recipe->name);
        if (list->count == MAX_ITEMS) return BAD_INPUT(error, "--recipes takes at most %d items", MAX_ITEMS);
        list->items[list->count++] = recipe;
        list->features |= recipe->features;
    }
    return true;
}
