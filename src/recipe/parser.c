// From JSON to a recipe.
#include <ctype.h>
#include <strings.h>

#include "src/base/format_names.h"
#include "src/recipe/recipe.h"

#define EXTENSION ".json"
enum { MAX_RULES = 4096, MAX_PATTERN = 200 };

// One object of the file. Errors name `where`.
typedef struct {
    const cJSON *object;
    char where[PATH_SIZE + 32];
    Error *error;
} Reader;

#define REFUSE(r, format, ...) BAD_INPUT((r)->error, "%.800s: " format, (r)->where, __VA_ARGS__)

// The place of `word` in "a|b|c", or -1.
static int place_in(const char *word, const char *words) {
    for (int place = 0; *words; place++) {
        const size_t length = strcspn(words, "|");
        if (strlen(word) == length && strncmp(word, words, length) == 0) return place;
        words += length + (words[length] == '|');
    }
    return -1;
}

static bool has_only(const Reader *r, const char *keys) {
    if (!cJSON_IsObject(r->object)) return REFUSE(r, "%s", "it must be a JSON object");
    const cJSON *item;
    cJSON_ArrayForEach (item, r->object) {
        if (place_in(item->string, keys) < 0)
            return REFUSE(r, "unknown key \"%.50s\"; the keys are %s", item->string, keys);
        if (json_member(r->object, item->string) != item)
            return REFUSE(r, "\"%s\" appears twice", item->string);
    }
    return true;
}

// These leave the result as it is if the key is absent.
static bool read_text(const char **text, const Reader *r, const char *key) {
    const cJSON *item = json_member(r->object, key);
    if (cJSON_IsString(item)) *text = item->valuestring;
    return !item || cJSON_IsString(item) || REFUSE(r, "\"%s\" must be a string", key);
}

static bool read_flag(bool *flag, const Reader *r, const char *key) {
    const cJSON *item = json_member(r->object, key);
    if (item) *flag = cJSON_IsTrue(item);
    return !item || cJSON_IsBool(item) || REFUSE(r, "\"%s\" must be true or false", key);
}

static bool read_choice(int *choice, const Reader *r, const char *key, const char *choices) {
    const char *word = NULL;
    if (!read_text(&word, r, key)) return false;
    if (word) *choice = place_in(word, choices);
    return !word || *choice >= 0 || REFUSE(r, "\"%s\" must be one of %s, not \"%.50s\"", key, choices, word);
}

static bool read_recipe_name(const Recipe **recipe, const Reader *r, const char *key) {
    const char *name = NULL;
    if (!read_text(&name, r, key)) return false;
    if (name) *recipe = recipe_from_name(name);
    return !name || *recipe ||
           REFUSE(r, "\"%s\" must be a name that `train_gpt recipes` lists, not \"%.50s\"", key, name);
}

static bool read_blocks(OperandFormat *how, const Reader *r) {
    const cJSON *size = json_member(r->object, "block");
    if (how->scaling < SCALING_BLOCK)
        return (!size && !how->square) ||
               REFUSE(r, "%s", "\"block\" and \"square\" need the scaling block or two_level");
    const int64_t block = size ? json_count(size) : how->scaling == SCALING_BLOCK ? 32 : 16;
    if (block < SMALLEST_BLOCK || block > LARGEST_BLOCK || (block & (block - 1)))
        return REFUSE(r, "%s", "\"block\" must be 16, 32, 64 or 128");
    how->block = (int)block;
    return true;
}

static bool read_matmuls(unsigned *matmuls, const Reader *r) {
    const cJSON *list = json_member(r->object, "matmuls"), *item;
    if (!list) return true;
    *matmuls = 0;
    bool known = cJSON_IsArray(list);
    cJSON_ArrayForEach (item, list) {
        int bit = 0;
        while (bit < 3 && !(cJSON_IsString(item) && strcmp(item->valuestring, MATMUL_NAMES[bit]) == 0)) bit++;
        known &= bit < 3;
        *matmuls |= 1u << bit;
    }
    return (known && *matmuls) ||
           REFUSE(r, "%s", "\"matmuls\" must be a list of forward, grad_input or grad_weight");
}

static bool read_packing(RecipeRule *rule, const Reader *r) {
    const cJSON *group = json_member(r->object, "group");
    int kind = 0;
    Packing *p = &rule->packing;
    if (!has_only(r, "sites|quantizer|group|zero_point") ||
        !read_choice(&kind, r, "quantizer", "int8|int4|e4m3|e2m1") ||
        !read_flag(&p->zero_point, r, "zero_point"))
        return false;
    rule->how.format = FORMAT_FP32;
    p->kind = (CodeKind)(CODES_INT8 + kind);
    p->group = group ? json_count(group) : usual_group(p->kind);
    if (p->group != 0 && p->group < SMALLEST_GROUP)
        return REFUSE(r, "\"group\" must be 0, or at least %d", SMALLEST_GROUP);
    return !p->zero_point || codes_are_integers(p->kind) ||
           REFUSE(r, "%s", "\"zero_point\" needs int8 or int4");
}

static bool read_sites(RecipeRule *rule, const Reader *r) {
    return read_text(&rule->sites, r, "sites") &&
           ((rule->sites && strlen(rule->sites) <= MAX_PATTERN) ||
            REFUSE(r, "it needs \"sites\", a pattern of at most %d bytes such as \"h.0.*\"", MAX_PATTERN));
}

static bool read_rule(RecipeRule *rule, const Reader *r) {
    if (json_member(r->object, "quantizer")) return read_sites(rule, r) && read_packing(rule, r);
    const char *format = NULL;
    int scaling = -1, stochastic = 0;
    OperandFormat *how = &rule->how;
    if (!has_only(r, "sites|recipe|format|scaling|block|square|rounding|hadamard|matmuls") ||
        !read_sites(rule, r) || !read_recipe_name(&rule->recipe, r, "recipe") ||
        !read_text(&format, r, "format") ||
        !read_choice(&scaling, r, "scaling", "none|delayed|current|block|two_level") ||
        !read_choice(&stochastic, r, "rounding", "nearest|stochastic") ||
        !read_flag(&how->square, r, "square") || !read_flag(&how->hadamard, r, "hadamard"))
        return false;
    if (rule->recipe ? cJSON_GetArraySize(r->object) != 2 : !format)
        return REFUSE(r, "%s", "it needs a \"format\", or a \"recipe\" and nothing else");
    if (rule->recipe) return true;
    Error cause;
    if (!format_parse(&how->format, format, &cause)) return REFUSE(r, "%.150s", cause.message);
    how->scaling = scaling < 0 ? SCALING_NONE : (Scaling)scaling;
    how->stochastic = stochastic;
    rule->quantizes = cJSON_GetArraySize(r->object) > 2 ? ALL_MATMULS : 0;
    if (!read_matmuls(&rule->quantizes, r)) return false;
    if (rule->quantizes && how->format == FORMAT_FP32)
        return REFUSE(r, "%s", "fp32 takes no scaling or rounding");
    if (how->scaling != SCALING_NONE && format_exponent_bits(how->format) > 5)
        return REFUSE(r, "%s",
                      "a scaled format has at most 5 exponent bits, or its products would overflow fp32");
    return read_blocks(how, r);
}

static bool read_storage(Format *format, const Reader *r, const char *key, bool *coded) {
    static const Format FORMATS[] = {FORMAT_FP32, FORMAT_FP16, FORMAT_BF16, FORMAT_FP32};
    int choice = -1;
    if (!read_choice(&choice, r, key, coded ? "fp32|fp16|bf16|dynamic8" : "fp32|fp16|bf16")) return false;
    if (choice >= 0) *format = FORMATS[choice];
    if (choice >= 0 && coded) *coded = choice == 3;
    return true;
}

static bool read_optimizer(OptimizerKind *kind, const Reader *r) {
    int rounding = (int)kind->rounding;
    if (!has_only(r, "weights|moments|arithmetic|rounding") ||
        !read_storage(&kind->weights, r, "weights", NULL) ||
        !read_storage(&kind->moments, r, "moments", &kind->coded_moments) ||
        !read_storage(&kind->arithmetic, r, "arithmetic", NULL) ||
        !read_choice(&rounding, r, "rounding", "nearest|stochastic|kahan"))
        return false;
    kind->rounding = (UpdateRounding)rounding;
    return kind->rounding == UPDATE_NEAREST || kind->weights != FORMAT_FP32 ||
           REFUSE(r, "%s", "a \"rounding\" other than nearest needs \"weights\" in fp16 or bf16");
}

static unsigned features_of(const RecipeRule *rule) {
    if (rule->recipe) return rule->recipe->features & ~(unsigned)(RECIPE_LOSS_SCALE | RECIPE_LOSS_SCALER);
    return rule->how.scaling == SCALING_DELAYED ? RECIPE_AMAX_HISTORY | RECIPE_TENSOR_SCALES
           : rule->how.scaling == SCALING_BLOCK ? RECIPE_BLOCK_SCALES
           : rule->how.scaling == SCALING_NONE  ? 0
                                                : RECIPE_TENSOR_SCALES;
}

static bool read_rules(Recipe *recipe, const Reader *top) {
    const cJSON *rules = json_member(top->object, "rules");
    if (rules && (!cJSON_IsArray(rules) || cJSON_GetArraySize(rules) > MAX_RULES))
        return REFUSE(top, "\"rules\" must be a list of at most %d", MAX_RULES);
    recipe->rules = allocate((size_t)cJSON_GetArraySize(rules), sizeof *recipe->rules);
    Reader r = {.error = top->error};
    cJSON_ArrayForEach (r.object, rules) {
        RecipeRule *rule = &recipe->rules[recipe->rule_count++];
        snprintf(r.where, sizeof r.where, "%.*s, rule %d", PATH_SIZE, top->where, recipe->rule_count);
        if (!read_rule(rule, &r)) return false;
        recipe->features |= features_of(rule);
    }
    return true;
}

// It is part of folder names, and must not pass for a built-in recipe that the file may differ from.
static void name_file(Recipe *recipe, const char *given, const char *path) {
    const bool takes_own = given && *given && !recipe_from_name(given);
    const char *name = takes_own ? given : strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    const char *dot = takes_own ? NULL : strrchr(name, '.');
    snprintf(recipe->name, sizeof recipe->name, "%.*s",
             (int)min_i64(40, dot ? dot - name : (int64_t)strlen(name)), name);
    for (char *c = recipe->name; *c; c++)
        if (!isalnum((unsigned char)*c) && *c != '-') *c = '_';
    const size_t length = strlen(recipe->name);
    if (length == 0 || recipe_from_name(recipe->name))
        snprintf(recipe->name + length, sizeof recipe->name - length, "_file");
    cJSON_DeleteItemFromObjectCaseSensitive(recipe->json, "name");
    cJSON_AddStringToObject(recipe->json, "name", recipe->name);
}

bool recipe_from_json(const Recipe **result, cJSON *json, const char *path, Error *error) {
    static Recipe *all;
    Recipe *recipe = allocate(1, sizeof *recipe);
    *recipe = (Recipe){.summary = "", .from_file = path != NULL, .json = json, .next = all};
    all = recipe;
    Reader r = {.object = json, .error = error},
           optimizer = {.object = json_member(json, "optimizer"), .error = error};
    snprintf(r.where, sizeof r.where, "%s", path ? path : "a built-in recipe");
    snprintf(optimizer.where, sizeof optimizer.where, "%.*s, \"optimizer\"", PATH_SIZE, r.where);
    const char *name = NULL;
    int loss_scaling = -1;
    if (!has_only(&r, "name|summary|base|loss_scaling|optimizer|rules") || !read_text(&name, &r, "name") ||
        !read_text(&recipe->summary, &r, "summary") || !read_recipe_name(&recipe->base, &r, "base") ||
        !read_choice(&loss_scaling, &r, "loss_scaling", "none|static|dynamic"))
        return false;

    const OptimizerKind plain = {FORMAT_FP32, FORMAT_FP32, FORMAT_FP32, UPDATE_NEAREST, false};
    recipe->optimizer = recipe->base ? recipe->base->optimizer : plain;
    recipe->features = recipe->base ? recipe->base->features : 0;
    if (loss_scaling >= 0) recipe->features &= ~(unsigned)(RECIPE_LOSS_SCALE | RECIPE_LOSS_SCALER);
    recipe->features |=
        (loss_scaling >= 1 ? RECIPE_LOSS_SCALE : 0) | (loss_scaling == 2 ? RECIPE_LOSS_SCALER : 0);
    if ((optimizer.object && !read_optimizer(&recipe->optimizer, &optimizer)) || !read_rules(recipe, &r))
        return false;
    if (path)
        name_file(recipe, name, path);
    else
        snprintf(recipe->name, sizeof recipe->name, "%s", name ? name : "");
    *result = recipe;
    return true;
}

bool recipe_names_file(const char *name) {
    const size_t length = strlen(name);
    return strchr(name, '/') ||
           (length >= strlen(EXTENSION) && strcasecmp(name + length - strlen(EXTENSION), EXTENSION) == 0);
}

bool recipe_find(const Recipe **recipe, const char *name, Error *error) {
    cJSON *json;
    if (recipe_names_file(name))
        return json_read_object(&json, name, error) && recipe_from_json(recipe, json, name, error);
    if ((*recipe = recipe_from_name(name))) return true;
    char names[512] = "";
    for (int i = 0, used = 0; i < RECIPE_COUNT; i++)
        used += snprintf(names + used, sizeof names - (size_t)used, "%s, ", recipe_builtin(i)->name);
    return BAD_INPUT(error, "unknown recipe '%.100s'; the recipes are %sor a " EXTENSION " file", name,
                     names);
}
