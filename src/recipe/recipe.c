// Decides which rules apply to a site.
#include "src/recipe/recipe.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

#include "src/ranks/ranks.h"

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

// A pattern may count layers from the end: h.-1 is the last one.
static bool pattern_matches(const char *pattern, const ModelConfig *config, TensorId site) {
    if (strncmp(pattern, "h.-", 3) != 0) return fnmatch(pattern, tensor_name(site).text, 0) == 0;
    char absolute[256], *rest;
    const int64_t from_end = min_i64(strtoll(pattern + 3, &rest, 10), INT32_MAX);
    snprintf(absolute, sizeof absolute, "h.%" PRId64 "%s", config->layers - max_i64(from_end, 0), rest);
    return fnmatch(absolute, tensor_name(site).text, 0) == 0;
}

static bool matches(const RecipeRule *rule, const ModelConfig *config, TensorId site) {
    const char *opt_in = ROLES[site.role].opt_in;
    if (rule->kind == RULE_QUANTIZE && site.role != ROLE_WEIGHT) return false;
    if (rule->kind == RULE_OPERAND && !(rule->matmuls & tensor_read_by(site))) return false;
    if (rule->kind != RULE_RECIPE && opt_in && !ends_with(rule->sites, opt_in)) return false;
    return pattern_matches(rule->sites, config, site);
}

static SiteFormats apply(const RecipeRule *rule, SiteFormats before, const ModelConfig *config,
                         TensorId site) {
    switch (rule->kind) {
    case RULE_STORE: return (SiteFormats){.stored = rule->how.format};
    case RULE_RECIPE: return recipe_site(rule->recipe, config, site);
    case RULE_QUANTIZE: return (SiteFormats){.stored = FORMAT_FP32, .packing = rule->packing};
    default:
        // Values that had been rounded to nearest on their way would leave stochastic rounding nothing to do.
        if (rule->how.stochastic && rule->how.format == before.stored) before.stored = FORMAT_FP32;
        return (SiteFormats){
            .stored = before.stored, .cast_for = rule->matmuls & tensor_read_by(site), .operand = rule->how};
    }
}

SiteFormats recipe_site(const Recipe *recipe, const ModelConfig *config, TensorId site) {
    if (!recipe) return (SiteFormats){.stored = FORMAT_FP32};
    SiteFormats formats = recipe_site(recipe->base, config, site);
    for (const RecipeRule *rule = recipe->rules; rule < recipe->rules + recipe->rule_count; rule++)
        if (matches(rule, config, site)) formats = apply(rule, formats, config, site);
    // Only the weight gradient's operands are transformed. On a weight the flag stays, and is refused below.
    if (!(formats.cast_for & MATMUL_GRAD_WEIGHT) && site.role != ROLE_WEIGHT)
        formats.operand.hadamard = false;
    return formats;
}

bool site_is_exact(const SiteFormats *f) {
    return f->stored == FORMAT_FP32 && !f->cast_for && !f->packing.kind;
}

bool recipe_rounds_nothing(const Recipe *recipe) {
    if (recipe->optimizer.weights != FORMAT_FP32) return false;
    for (const Recipe *r = recipe; r; r = r->base)
        if (r->rule_count > 0) return false;
    return true;
}

static bool matches_a_bias(const RecipeRule *rule, const ModelConfig *config, Module linear) {
    return matches(rule, config, (TensorId){linear, ROLE_BIAS}) ||
           matches(rule, config, (TensorId){linear, ROLE_GRAD_BIAS});
}

// A rule such as *.grad_bias serves every model, also one that has no biases.
static bool is_for_all_biases(const RecipeRule *rule, const ModelConfig *config) {
    for (ModuleId id = FIRST_IN_LAYER; id <= LAST_IN_LAYER; id++)
        if (MODULES[id].kind == KIND_LINEAR && !matches_a_bias(rule, config, (Module){id, 0})) return false;
    return true;
}

static void list_modules(char *text, size_t size, SiteList sites) {
    bool listed[MODULE_COUNT] = {0};
    *text = '\0';
    for (const TensorId *site = sites.ids; site < sites.ids + sites.count; site++) {
        if (listed[site->module.id]) continue;
        listed[site->module.id] = true;
        snprintf(text + strlen(text), size - strlen(text), "%s%s%s", *text ? ", " : "",
                 module_in_layer(site->module.id) ? "h.N." : "", MODULES[site->module.id].name);
    }
}

static bool check_rule(const Recipe *recipe, int index, const ModelConfig *config, SiteList sites,
                       RecipeUse use, Error *error) {
    const RecipeRule *rule = &recipe->rules[index];
    for (int64_t i = 0; i < sites.count; i++)
        if (matches(rule, config, sites.ids[i])) return true;
    if (is_for_all_biases(rule, config)) return true;
    char modules[512];
    list_modules(modules, sizeof modules, sites);
    error_set(error, STATUS_BAD_INPUT,
              "recipe %s, rule %d: \"%s\" matches no %s of this model, whose modules are %s; docs/recipes.md "
              "lists their sites",
              recipe->name, index + 1, rule->sites,
              rule->kind == RULE_OPERAND ? "input, weight or grad_output of a linear layer" : "site",
              modules);
    if (use == FOR_NEW_RUN || !matches_a_bias(rule, config, top_module(MODULE_HEAD))) return false;
    if (ranks_leads()) fprintf(stderr, "warning %s\n", error_line(error));
    return true;
}

static bool has_tensor_scale(const SiteFormats *f) {
    return f->cast_for && operand_has_tensor_scale(&f->operand);
}

static bool check_linear(const Recipe *recipe, const ModelConfig *config, Module linear, Error *error) {
    const SiteFormats input = recipe_site(recipe, config, (TensorId){linear, ROLE_INPUT}),
                      weight = recipe_site(recipe, config, (TensorId){linear, ROLE_WEIGHT}),
                      gradient = recipe_site(recipe, config, (TensorId){linear, ROLE_GRAD_OUTPUT}),
                      accumulator = recipe_site(recipe, config, (TensorId){linear, ROLE_ACCUMULATOR});
    if (input.operand.hadamard != gradient.operand.hadamard || weight.operand.hadamard)
        return BAD_INPUT(error,
                         "recipe %s: in %s, \"hadamard\" has to be on both input and grad_output or on "
                         "neither, and never on weight",
                         recipe->name, module_name(linear).text);
    const bool scaled = has_tensor_scale(&input) || has_tensor_scale(&weight) || has_tensor_scale(&gradient);
    if (scaled && format_exponent_bits(accumulator.stored) < 8)
        return BAD_INPUT(error,
                         "recipe %s: %s sums codes that a tensor scale has pushed to their format's top, "
                         "which overflow its accumulator; give that 8 exponent bits, as in e8m10",
                         recipe->name, module_name(linear).text);
    return true;
}

bool recipe_check(const Recipe *recipe, const ModelConfig *config, SiteList sites, RecipeUse use,
                  Error *error) {
    for (int i = 0; i < recipe->rule_count; i++)
        if (!check_rule(recipe, i, config, sites, use, error)) return false;
    for (const TensorId *site = sites.ids; site < sites.ids + sites.count; site++)
        if (site->role == ROLE_ACCUMULATOR && !check_linear(recipe, config, site->module, error))
            return false;
    return true;
}
