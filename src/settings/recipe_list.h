// Some commands take several recipes.
#pragma once

#include "src/settings/settings.h"

enum { MAX_ITEMS = 32 };

typedef struct {
    const Recipe *items[MAX_ITEMS];
    int count;
    unsigned features; // those that any of them has
} RecipeList;

bool recipe_list_add(RecipeList *, const char *name, Error *);
// The names have commas between them.
bool recipe_list_add_all(RecipeList *, const char *names, Error *);
// Puts a name at the front of such a list, unless it is there.
void recipe_names_include(Text names, const char *name);
// Reads --recipes, or --recipe, which stands for the baseline and that one. A --baseline joins the list.
bool recipe_list_parse(RecipeList *, Settings *, Error *);
// Gives the baseline's place in that list. It is -1 if the list lacks fp32 and no other is named.
bool recipe_list_find_baseline(int *place, const RecipeList *, const Settings *, Error *);
// Adds a copy of each recipe file to a comparison's record, from which `recipe_list_parse` then takes it.
void recipe_list_record(cJSON *about, const RecipeList *, const char *names);
