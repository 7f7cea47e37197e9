// The recipes of a command that takes several.
#pragma once

#include "src/recipe/recipe.h"
#include "src/settings/settings.h"

#define BASELINE "fp32"

enum { MAX_ITEMS = 32 };

typedef struct {
    const Recipe *items[MAX_ITEMS];
    int count;
    unsigned features; // of any of them
} RecipeList;

// From --recipes, or from --recipe, which stands for the baseline and that one.
bool recipe_list_parse(RecipeList *, Settings *, Error *);
