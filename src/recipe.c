#include "src/recipe.h"

#include <fnmatch.h>
#include <strings.h>

const Recipe RECIPES[] = {
    {.name = "fp32", .summary = "nothing is narrow"},
    {
        .name = "fp16",
        .summary = "PyTorch's autocast in fp16, with no loss scaling",
        .rules = {{"*", FORMAT_FP16, SCALING_NONE}},
    },
    {
        .name = "fp16_scaler",
        .alias = "fp16+scaler",
        .summary = "fp16 with GradScaler's dynamic loss scale",
        .base = "fp16",
        .loss_scaler = true,
    },
    {
        .name = "bf16",
        .summary = "fp16's cast points in bf16, with fp32 weight gradients",
        .rules = {{"*", FORMAT_BF16, SCALING_NONE},
                  {"*.grad_weight", FORMAT_FP32, SCALING_NONE},
                  {"*.grad_bias", FORMAT_FP32, SCALING_NONE}},
    },
    {
        .name = "fp8",
        .summary = "bf16, with the blocks' matmuls on E4M3 and E5M2 under delayed scales",
        .base = "bf16",
        .rules = {{"h.*.c_*.input", FORMAT_E4M3, SCALING_DELAYED},
                  {"h.*.c_*.weight", FORMAT_E4M3, SCALING_DELAYED},
                  {"h.*.c_*.grad_output", FORMAT_E5M2, SCALING_DELAYED}},
    },
};
const int RECIPE_COUNT = sizeof RECIPES / sizeof *RECIPES;

static const Recipe *lookup(const char *name) {
    for (const Recipe *r = RECIPES; name && r < RECIPES + RECIPE_COUNT; r++)
        if (strcasecmp(name, r->name) == 0 || (r->alias && strcasecmp(name, r->alias) == 0)) return r;
    return NULL;
}

bool recipe_find(const Recipe **recipe, const char *name, Error *error) {
    *recipe = lookup(name);
    if (*recipe) return true;
    char names[512] = "";
    for (int i = 0, used = 0; i < RECIPE_COUNT; i++)
        used += snprintf(names + used, sizeof names - (size_t)used, "%s%s", i ? ", " : "", RECIPES[i].name);
    return BAD_INPUT(error, "unknown recipe '%s'; the recipes are %s", name, names);
}

SiteFormats recipe_site(const Recipe *recipe, const char *site) {
    if (!recipe) return (SiteFormats){FORMAT_FP32, FORMAT_FP32, SCALING_NONE};
    SiteFormats formats = recipe_site(lookup(recipe->base), site);
    for (const RecipeRule *rule = recipe->rules; rule < recipe->rules + RECIPE_RULES && rule->sites; rule++) {
        if (fnmatch(rule->sites, site, 0) != 0) continue;
        if (rule->scaling == SCALING_NONE) {
            formats.stored = rule->format;
        } else {
            formats.operand = rule->format;
            formats.scaling = rule->scaling;
        }
    }
    return formats;
}
