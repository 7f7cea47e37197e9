// Which rule applies to a site.
#include "src/recipe/recipe.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

static const char *const LINEARS[] = {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"};
static const char *const LINEAR_ROLES[] = {"input",       "weight",      "bias",
                                           "output",      "grad_output", "grad_input",
                                           "grad_weight", "grad_bias",   "accumulator"};
// Hardware keeps these wide unless it is told otherwise, so a pattern has to name them.
static const char *const OPT_IN_ROLES[] = {"accumulator", "scores", "residual", "grad_residual"};

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

const char *const MATMUL_NAMES[] = {"forward", "grad_input", "grad_weight"};

static unsigned matmuls_reading(const char *prefix, const char *role) {
    if (!strstr(prefix, ".c_") && strcmp(prefix, "lm_head") != 0) return 0;
    return strcmp(role, "input") == 0         ? MATMUL_FORWARD | MATMUL_GRAD_WEIGHT
           : strcmp(role, "weight") == 0      ? MATMUL_FORWARD | MATMUL_GRAD_INPUT
           : strcmp(role, "grad_output") == 0 ? MATMUL_GRAD_INPUT | MATMUL_GRAD_WEIGHT
                                              : 0;
}

// h.-1 is the last layer.
static bool matches(const RecipeRule *rule, const ModelConfig *config, const char *prefix, const char *role) {
    if (rule->packing.kind && strcmp(role, "weight") != 0) return false;
    if (rule->quantizes && !(rule->quantizes & matmuls_reading(prefix, role))) return false;
    for (size_t i = 0; i < COUNT(OPT_IN_ROLES) && !rule->recipe; i++)
        if (strcmp(role, OPT_IN_ROLES[i]) == 0 && !ends_with(rule->sites, i == 3 ? "residual" : role))
            return false;
    char site[96], pattern[256], *rest;
    snprintf(site, sizeof site, "%s.%s", prefix, role);
    if (strncmp(rule->sites, "h.-", 3) != 0) return fnmatch(rule->sites, site, 0) == 0;
    const int64_t from_end = min_i64(strtoll(rule->sites + 3, &rest, 10), INT32_MAX);
    snprintf(pattern, sizeof pattern, "h.%" PRId64 "%s", config->layers - max_i64(from_end, 0), rest);
    return fnmatch(pattern, site, 0) == 0;
}

SiteFormats recipe_site(const Recipe *recipe, const ModelConfig *config, const char *prefix,
                        const char *role) {
    if (!recipe) return (SiteFormats){.stored = FORMAT_FP32};
    SiteFormats formats = recipe_site(recipe->base, config, prefix, role);
    for (const RecipeRule *rule = recipe->rules; rule < recipe->rules + recipe->rule_count; rule++) {
        if (!matches(rule, config, prefix, role)) continue;
        // Values that were rounded to nearest on their way would leave it nothing to round.
        if (rule->how.stochastic && rule->how.format == formats.stored) formats.stored = FORMAT_FP32;
        formats = rule->recipe ? recipe_site(rule->recipe, config, prefix, role)
                  : rule->quantizes
                      ? (SiteFormats){.stored = formats.stored,
                                      .quantized = rule->quantizes & matmuls_reading(prefix, role),
                                      .operand = rule->how}
                      : (SiteFormats){.stored = rule->how.format, .packing = rule->packing};
    }
    if (!(formats.quantized & MATMUL_GRAD_WEIGHT) && strcmp(role, "weight") != 0)
        formats.operand.hadamard = false;
    return formats;
}

// Linear layer `index` of the model; the head is the last.
static bool linear_prefix(char *prefix, size_t size, const ModelConfig *config, int64_t index) {
    const int64_t in_blocks = config->layers * (int64_t)COUNT(LINEARS);
    snprintf(prefix, size, "lm_head");
    if (index < in_blocks) snprintf(prefix, size, "h.%" PRId64 ".%s", index / 4, LINEARS[index % 4]);
    return index <= in_blocks;
}

static bool matches_residual(const RecipeRule *rule, const ModelConfig *config, const char *norm) {
    return matches(rule, config, norm, "residual") || matches(rule, config, norm, "grad_residual");
}

static bool matches_any_site(const RecipeRule *rule, const ModelConfig *config) {
    char prefix[64];
    for (int64_t i = 0; linear_prefix(prefix, sizeof prefix, config, i); i++)
        for (size_t r = 0; r < COUNT(LINEAR_ROLES); r++)
            if (matches(rule, config, prefix, LINEAR_ROLES[r])) return true;
    for (int64_t layer = 0; layer < config->layers; layer++) {
        snprintf(prefix, sizeof prefix, "h.%" PRId64 ".attn", layer);
        if (matches(rule, config, prefix, "scores") || matches(rule, config, prefix, "probs") ||
            matches(rule, config, prefix, "grad_scores"))
            return true;
        snprintf(prefix, sizeof prefix, "h.%" PRId64 ".attn.qk_norm", layer);
        if (config->qk_norm &&
            (matches(rule, config, prefix, "output") || matches(rule, config, prefix, "grad_output")))
            return true;
        for (int norm = 1; norm <= 2; norm++) {
            snprintf(prefix, sizeof prefix, "h.%" PRId64 ".ln_%d", layer, norm);
            if (matches_residual(rule, config, prefix)) return true;
        }
    }
    return matches_residual(rule, config, "ln_f");
}

static bool accumulator_has_range(const Recipe *recipe, const ModelConfig *config, const char *prefix) {
    static const char *const OPERANDS[] = {"input", "weight", "grad_output"};
    bool scaled = false;
    for (size_t i = 0; i < COUNT(OPERANDS); i++) {
        const SiteFormats formats = recipe_site(recipe, config, prefix, OPERANDS[i]);
        scaled |= formats.quantized && operand_has_tensor_scale(&formats.operand);
    }
    return !scaled || format_exponent_bits(recipe_site(recipe, config, prefix, "accumulator").stored) == 8;
}

bool recipe_check(const Recipe *recipe, const ModelConfig *config, Error *error) {
    for (int i = 0; i < recipe->rule_count; i++)
        if (!matches_any_site(&recipe->rules[i], config))
            return BAD_INPUT(
                error,
                "recipe %s, rule %d: \"%s\" matches no %s of this model; docs/recipes.md lists the sites",
                recipe->name, i + 1, recipe->rules[i].sites,
                recipe->rules[i].quantizes ? "input, weight or grad_output of a linear layer" : "site");
    char prefix[64];
    for (int64_t i = 0; linear_prefix(prefix, sizeof prefix, config, i); i++) {
        const bool input = recipe_site(recipe, config, prefix, "input").operand.hadamard;
        if (input != recipe_site(recipe, config, prefix, "grad_output").operand.hadamard ||
            recipe_site(recipe, config, prefix, "weight").operand.hadamard)
            return BAD_INPUT(error,
                             "recipe %s: in %s, \"hadamard\" has to be on both input and grad_output or on "
                             "neither, and never on weight",
                             recipe->name, prefix);
        if (!accumulator_has_range(recipe, config, prefix))
            return BAD_INPUT(error,
                             "recipe %s: %s sums codes that a tensor scale has pushed to their format's top, "
                             "which overflow its accumulator; give that 8 exponent bits, as in e8m10",
                             recipe->name, prefix);
    }
    return true;
}
