// A recipe is data: which format each site has, and whether the loss is scaled.
//
// A site is a parameter's prefix and a role, such as h.1.mlp.c_fc.grad_output. docs/recipes.md lists them.
#pragma once

#include "kernels/error.h"
#include "kernels/numerics/format.h"

typedef enum { SCALING_NONE, SCALING_DELAYED } Scaling;

// An unscaled rule sets the format that a site is computed and stored in. A scaled one adds a second cast,
// whose result only the matmuls read. Of each kind, the last rule that matches a site wins.
typedef struct {
    const char *sites; // a shell pattern
    Format format;
    Scaling scaling;
} RecipeRule;

enum { RECIPE_RULES = 8 };

typedef struct {
    const char *name, *alias, *summary;
    const char *base; // a recipe whose rules come first, or NULL: without rules everything is fp32
    bool loss_scaler;
    RecipeRule rules[RECIPE_RULES];
} Recipe;

typedef struct {
    Format stored;
    Format operand;
    Scaling scaling; // of `operand`, which has no meaning without it
} SiteFormats;

extern const Recipe RECIPES[];
extern const int RECIPE_COUNT;

// By name or alias, in any letter case.
bool recipe_find(const Recipe **, const char *name, Error *);
SiteFormats recipe_site(const Recipe *, const char *site);
