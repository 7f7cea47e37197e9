// A recipe says how each site is rounded, how the optimizer stores its state, and how the loss is scaled.
// It is data: the built-in recipes are JSON too, and go through the same parser as a user's file.
// docs/recipe-files.md gives the format.
#pragma once

#include "kernels/numerics/low_precision_adamw.h"
#include "src/architecture/modules.h"

// Some settings apply only to a recipe that has one of these features.
enum {
    RECIPE_LOSS_SCALE = 1,
    RECIPE_LOSS_SCALER = 2, // The loss scale is dynamic.
    RECIPE_AMAX_HISTORY = 4,
    RECIPE_BLOCK_SCALES = 8, // It leaves the rounding of such scales to the flag.
    RECIPE_TENSOR_SCALES = 16
};

typedef struct Recipe Recipe;

// A rule does one of four things to the sites that it matches.
typedef enum {
    RULE_STORE,    // They are computed and stored in `how.format`.
    RULE_OPERAND,  // The `matmuls` read a second cast of them, as `how` says.
    RULE_RECIPE,   // They are as they are in another `recipe`.
    RULE_QUANTIZE, // The weights are trained as the quantize command will round them to `packing`.
} RuleKind;

typedef struct {
    const char *sites; // a shell pattern
    RuleKind kind;
    OperandFormat how;
    unsigned matmuls;
    bool keeps_others; // The other matmuls keep the casts of earlier rules.
    const Recipe *recipe;
    Packing packing;
} RecipeRule;

struct Recipe {
    char name[48];
    const char *summary;
    bool from_file;
    cJSON *json;
    const Recipe *base; // Its rules come first. Without any rule, a site is fp32.
    RecipeRule *rules;  // A later rule wins.
    int rule_count;
    OptimizerKind optimizer;
    Format newton_schulz;       // the format of Muon's iteration
    unsigned fast_accumulation; // the matmuls that ask for it
    unsigned features;
    int64_t layers; // Its rules were made for so many. This is INT64_MAX if they suit any depth.
    // A diagnosis tries a recipe with some sites in fp32, whatever the rules say. This is by `tensor_place`.
    const bool *spared;
    Recipe *next; // Recipes are small, and stay on this list until the process ends.
};

// builtin.c

extern const int RECIPE_COUNT;
const Recipe *recipe_builtin(int index);
// Finds a built-in recipe in any letter case, or returns NULL.
const Recipe *recipe_from_name(const char *name);
static inline const Recipe *recipe_fp32(void) { return recipe_from_name("fp32"); }

// parser.c

extern const Choice SCALE_ROUNDINGS[];

bool recipe_names_file(const char *name);
// Finds a built-in recipe, or reads a file.
bool recipe_find(const Recipe **, const char *name, Error *);
// Takes the JSON over. `path` is NULL for a built-in recipe.
bool recipe_from_json(const Recipe **, cJSON *, const char *path, Error *);

// amend.c

// Replaces the recipe with one that also has the changes. Each is a JSON object: a rule, which goes last, or
// some keys of a recipe file.
bool recipe_amend(const Recipe **, const char *changes, Error *);

// recipe.c

// This is what all of a recipe's rules make of one site.
typedef struct {
    Format stored;                     // The site is computed and kept in this format.
    unsigned cast_for;                 // These matmuls read a second cast of it,
    OperandFormat casts[MATMUL_KINDS]; // which are these, by `matmul_index`. The others are all zeros.
    Packing packing;                   // has a kind for a weight in quantization-aware training
} SiteFormats;

SiteFormats recipe_site(const Recipe *, const ModelConfig *, TensorId);
static inline const OperandFormat *site_cast(const SiteFormats *f, MatmulKind matmul) {
    return &f->casts[matmul_index(matmul)];
}
// Whether the recipe leaves the site in fp32.
bool site_is_exact(const SiteFormats *);

// Whether it has no rule, in itself or in its base, and keeps the weights in fp32.
bool recipe_rounds_nothing(const Recipe *);

// The sites of a model, as its plan has listed them.
typedef struct {
    TensorId *ids;
    int64_t count;
} SiteList;

// A stored run may have a rule for the bias of a head that has none, and must still open.
typedef enum { FOR_NEW_RUN, FOR_STORED_MODEL } RecipeUse;

// Refuses a rule that matches no site, a Hadamard transform that would not cancel, and an accumulator that
// is bound to overflow.
bool recipe_check(const Recipe *, const ModelConfig *, SiteList, RecipeUse, Error *);
// Warns of layers that the recipe does not cover, and of the first cast that drops another by accident.
void recipe_warn(const Recipe *, const ModelConfig *, SiteList);
