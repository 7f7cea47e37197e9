#include "src/recipe_list.h"

bool recipe_list_parse(RecipeList *list, Settings *s, Error *error) {
    *list = (RecipeList){0};
    bool single;
    const Recipe *recipe;
    if (!settings_single_wins(&single, s, s->recipe, s->recipes, "--recipe or --recipes", error))
        return false;
    if (single) {
        if (!recipe_find(&recipe, s->recipe, error)) return false;
        snprintf(s->recipes, sizeof s->recipes, "%s%s",
                 strcmp(recipe->name, BASELINE) != 0 ? BASELINE "," : "", recipe->name);
    }
    Text item;
    for (const char *cursor = s->recipes; list_next(&cursor, item);) {
        if (!recipe_find(&recipe, item, error)) return false;
        for (int i = 0; i < list->count; i++)
            if (list->items[i] == recipe) return BAD_INPUT(error, "--recipes names %s twice", recipe->name);
        if (list->count == MAX_ITEMS) return BAD_INPUT(error, "--recipes takes at most %d items", MAX_ITEMS);
        list->items[list->count++] = recipe;
        list->any_scaler |= recipe->loss_scaler;
    }
    return true;
}
