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
// Reads --recipes, or --recipe, which stands for fp32 and that one.
bool recipe_list_parse(RecipeList *, Settings *, Error *);
// Adds a copy of each recipe file to a comparison's record, from which `recipe_list_parse` then takes it.
void recipe_list_record(cJSON *about, const RecipeList *, const char *names);
