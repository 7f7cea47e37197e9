// Decides which rules apply to a site.
#include "src/recipe/recipe.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

#include "src/ranks/ranks.h"

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

// This is Python's slice of the layers, as in h.-2:.mlp.*.
typedef struct {
    int64_t begin, end;
    const char *rest; // what follows it, or NULL if the pattern has none
} LayerSlice;

static int64_t slice_bound(const char **cursor, int64_t layers, int64_t absent) {
    char *end;
    const int64_t number = max_i64(-INT32_MAX, strtoll(*cursor, &end, 10));
    if (end == *cursor) return absent;
    *cursor = end;
    return number < 0 ? layers + number : number;
}

static LayerSlice slice_of(const char *pattern, int64_t layers) {
    if (strncmp(pattern, "h.", 2) != 0) return (LayerSlice){0};
    const char *cursor = pattern + 2;
    LayerSlice slice = {.begin = slice_bound(&cursor, layers, 0)};
    if (*cursor++ != ':') return (LayerSlice){0};
    slice.end = slice_bound(&cursor, layers, layers);
    slice.rest = *cursor == '.' ? cursor : NULL;
    return slice;
}

// A pattern may count layers from the end: h.-1 is the last one.
static bool pattern_matches(const char *pattern, const ModelConfig *config, TensorId site) {
    const LayerSlice slice = slice_of(pattern, config->layers);
    const int layer = site.module.layer;
    char absolute[256], *rest;
    if (slice.rest) {
        if (layer == NO_LAYER || layer < slice.begin || layer >= slice.end) return false;
        snprintf(absolute, sizeof absolute, "h.%d%s", layer, slice.rest);
    } else if (strncmp(pattern, "h.-", 3) == 0) {
        const int64_t from_end = min_i64(strtoll(pattern + 3, &rest, 10), INT32_MAX);
        snprintf(absolute, sizeof absolute, "h.%" PRId64 "%s", config->layers - max_i64(from_end, 0), rest);
    } else {
        snprintf(absolute, sizeof absolute, "%s", pattern);
    }
    return fnmatch(absolute, tensor_name(site).text, 0) == 0;
}

// The probabilities never leave attention's kernel, so they only take a fixed scale, and only by name.
static bool scales_probabilities(const RecipeRule *rule, TensorId site) {
    const bool has_tensor_scale =
        rule->how.scaling == SCALING_CURRENT || rule->how.scaling == SCALING_DELAYED;
    return site.role == ROLE_PROBS && ends_with(rule->sites, ROLES[ROLE_PROBS].name) && has_tensor_scale &&
           !rule->how.stochastic;
}

static bool matches(const RecipeRule *rule, const ModelConfig *config, TensorId site) {
    const char *opt_in = ROLES[site.role].opt_in;
    if (rule->kind == RULE_QUANTIZE && site.role != ROLE_WEIGHT) return false;
    if (rule->kind == RULE_OPERAND && !(rule->matmuls & tensor_read_by(site)) &&
        !scales_probabilities(rule, site))
        return false;
    if (rule->kind != RULE_RECIPE && opt_in && !ends_with(rule->sites, opt_in)) return false;
    return pattern_matches(rule->sites, config, site);
}

static SiteFormats add_cast(SiteFormats f, const OperandFormat *how, unsigned matmuls, TensorId site) {
    f.cast_for |= matmuls & tensor_read_by(site);
    for (MatmulKind matmul = 1; matmul < ALL_MATMULS; matmul *= 2) {
        if (!(matmul & matmuls & tensor_read_by(site))) continue;
        OperandFormat *cast = &f.casts[matmul_index(matmul)];
        *cast = *how;
        // Only the weight gradient's operands are transformed. A weight keeps the flag, to be refused.
        cast->hadamard &= matmul == MATMUL_GRAD_WEIGHT || site.role == ROLE_WEIGHT;
        cast->dequantized = site.role == ROLE_QKV;
    }
    return f;
}

static SiteFormats apply(const RecipeRule *rule, SiteFormats before, const ModelConfig *config,
                         TensorId site) {
    if (rule->kind == RULE_RECIPE) return recipe_site(rule->recipe, config, site);
    if (rule->kind == RULE_QUANTIZE) return (SiteFormats){.stored = FORMAT_FP32, .packing = rule->packing};
    // Another site stores attention's input, so any rounding of `qkv` is a second cast.
    if (site.role == ROLE_QKV && rule->how.format != FORMAT_FP32)
        return add_cast((SiteFormats){.stored = FORMAT_FP32}, &rule->how, MATMUL_FORWARD, site);
    if (rule->kind == RULE_STORE) return (SiteFormats){.stored = rule->how.format};
    if (site.role == ROLE_PROBS) return (SiteFormats){.stored = format_for_fractions(rule->how.format)};
    // Values that had been rounded to nearest on their way would leave stochastic rounding nothing to do.
    if (rule->how.stochastic && rule->how.format == before.stored) before.stored = FORMAT_FP32;
    const bool keeps = rule->keeps_others && before.cast_for;
    return add_cast(keeps ? before : (SiteFormats){.stored = before.stored}, &rule->how, rule->matmuls, site);
}

static bool is_spared(const Recipe *recipe, TensorId site) {
    return recipe->spared && recipe->spared[tensor_place(site)];
}

SiteFormats recipe_site(const Recipe *recipe, const ModelConfig *config, TensorId site) {
    if (!recipe || is_spared(recipe, site)) return (SiteFormats){.stored = FORMAT_FP32};
    SiteFormats formats = recipe_site(recipe->base, config, site);
    for (const RecipeRule *rule = recipe->rules; rule < recipe->rules + recipe->rule_count; rule++)
        if (matches(rule, config, site)) formats = apply(rule, formats, config, site);
    // A Hadamard transform only cancels if the weight gradient's other operand has it too.
    if (is_spared(recipe, (TensorId){site.module, site.role == ROLE_INPUT ? ROLE_GRAD_OUTPUT : ROLE_INPUT}))
        formats.casts[matmul_index(MATMUL_GRAD_WEIGHT)].hadamard = false;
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

// A slice such as h.1:-1.* is empty in a shallow model, and the recipe should still serve that.
static bool is_for_deeper_models(const RecipeRule *rule, const ModelConfig *config, SiteList sites) {
    const LayerSlice slice = slice_of(rule->sites, INT16_MAX);
    if (!slice.rest || slice.begin >= slice.end) return false;
    char pattern[256];
    snprintf(pattern, sizeof pattern, "h.:%s", slice.rest);
    RecipeRule in_any_layer = *rule;
    in_any_layer.sites = pattern;
    for (int64_t i = 0; i < sites.count; i++)
        if (matches(&in_any_layer, config, sites.ids[i])) return true;
    return false;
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

static bool check_attention_rule(const Recipe *recipe, int index, Error *error) {
    const RecipeRule *rule = &recipe->rules[index];
    const bool of_probs = ends_with(rule->sites, ROLES[ROLE_PROBS].name);
    if (rule->kind != RULE_OPERAND || !(of_probs || ends_with(rule->sites, ROLES[ROLE_QKV].name)))
        return true;
    if (rule->how.hadamard || rule->matmuls != ALL_MATMULS)
        return BAD_INPUT(
            error, "recipe %s, rule %d: \"hadamard\" and \"matmuls\" are for linear layers, not attention",
            recipe->name, index + 1);
    if (!of_probs || scales_probabilities(rule, (TensorId){.role = ROLE_PROBS})) return true;
    return BAD_INPUT(error, "recipe %s, rule %d: probs take only a tensor scale, and round to nearest",
                     recipe->name, index + 1);
}

static bool check_rule(const Recipe *recipe, int index, const ModelConfig *config, SiteList sites,
                       RecipeUse use, Error *error) {
    const RecipeRule *rule = &recipe->rules[index];
    if (!check_attention_rule(recipe, index, error)) return false;
    for (int64_t i = 0; i < sites.count; i++)
        if (matches(rule, config, sites.ids[i])) return true;
    if (is_for_deeper_models(rule, config, sites) || is_for_all_biases(rule, config)) return true;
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

static bool fills_its_range(const SiteFormats *f) {
    for (int i = 0; i < MATMUL_KINDS; i++)
        if (operand_has_tensor_scale(&f->casts[i]) || f->casts[i].scaling == SCALING_ROW) return true;
    return false;
}

static bool check_linear(const Recipe *recipe, const ModelConfig *config, Module linear, Error *error) {
    const SiteFormats input = recipe_site(recipe, config, (TensorId){linear, ROLE_INPUT}),
                      weight = recipe_site(recipe, config, (TensorId){linear, ROLE_WEIGHT}),
                      gradient = recipe_site(recipe, config, (TensorId){linear, ROLE_GRAD_OUTPUT}),
                      accumulator = recipe_site(recipe, config, (TensorId){linear, ROLE_ACCUMULATOR});
    if (site_cast(&input, MATMUL_GRAD_WEIGHT)->hadamard !=
            site_cast(&gradient, MATMUL_GRAD_WEIGHT)->hadamard ||
        site_cast(&weight, MATMUL_FORWARD)->hadamard || site_cast(&weight, MATMUL_GRAD_INPUT)->hadamard)
        return BAD_INPUT(error,
                         "recipe %s: in %s, \"hadamard\" has to be on both input and grad_output or on "
                         "neither, and never on weight",
                         recipe->name, module_name(linear).text);
    const bool scaled = fills_its_range(&input) || fills_its_range(&weight) || fills_its_range(&gradient);
    if (scaled && format_exponent_bits(accumulator.stored) < 8)
        return BAD_INPUT(error,
                         "recipe %s: %s sums codes that a scale has pushed to their format's top, "
                         "which overflow its accumulator; give that 8 exponent bits, as in e8m10",
                         recipe->name, module_name(linear).text);
    return true;
}

// Returns whether it has warned.
static bool warn_of_dropped_cast(const Recipe *recipe, const ModelConfig *config, TensorId site) {
    SiteFormats formats = recipe_site(recipe->base, config, site);
    for (const RecipeRule *rule = recipe->rules; rule < recipe->rules + recipe->rule_count; rule++) {
        if (!matches(rule, config, site)) continue;
        const bool drops = rule->kind == RULE_OPERAND && !rule->keeps_others && formats.cast_for &&
                           !(formats.cast_for & rule->matmuls);
        if (drops) {
            fprintf(stderr,
                    "warning recipe %s, rule %d replaces the cast that %s had for %s; to have both, add "
                    "\"keep_others\": true\n",
                    recipe->name, (int)(rule - recipe->rules) + 1, tensor_name(site).text,
                    choice_name(MATMULS, (int)formats.cast_for));
            return true;
        }
        formats = apply(rule, formats, config, site);
    }
    return false;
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

void recipe_warn(const Recipe *recipe, const ModelConfig *config, SiteList sites) {
    if (ranks_leads() && config->layers > recipe->layers)
        fprintf(stderr,
                "warning recipe %s covers only the first %" PRId64 " of this model's %" PRId64 " layers\n",
                recipe->name, recipe->layers, config->layers);
    for (int64_t i = 0; ranks_leads() && recipe->from_file && i < sites.count; i++)
        if (warn_of_dropped_cast(recipe, config, sites.ids[i])) break;
}
