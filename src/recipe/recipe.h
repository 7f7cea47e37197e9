// A recipe is data: how each site is rounded, how the optimizer keeps its state, and how the loss is scaled.
// The built-in ones are JSON too, and go through the same reader. docs/recipe-files.md gives the format.
//
// A site is a parameter's prefix and a role, such as h.1.mlp.c_fc.grad_output.
#pragma once

#include "kernels/numerics/low_precision_adamw.h"
#include "kernels/numerics/operand_format.h"
#include "src/architecture/parameters.h"
#include "src/base/json.h"

// What a recipe has that a setting may belong to.
enum {
    RECIPE_LOSS_SCALE = 1,
    RECIPE_LOSS_SCALER = 2,
    RECIPE_AMAX_HISTORY = 4,
    RECIPE_BLOCK_SCALES = 8,
    RECIPE_TENSOR_SCALES = 16
};

// The three of a linear layer.
typedef enum {
    MATMUL_FORWARD = 1,
    MATMUL_GRAD_INPUT = 2,
    MATMUL_GRAD_WEIGHT = 4,
    ALL_MATMULS = 7
} MatmulKind;
extern const char *const MATMUL_NAMES[3]; // by bit

typedef struct {
    Format stored;      // what the site is computed and kept in
    unsigned quantized; // the matmuls that read a second cast of it:
    OperandFormat operand;
    Packing packing; // of a weight that is trained as `quantize` will round it
} SiteFormats;

typedef struct Recipe Recipe;

typedef struct {
    const char *sites;    // a shell pattern
    const Recipe *recipe; // if set, the sites are as they are in that one
    unsigned quantizes; // matmuls. With none, `how.format` is the stored format, and there is no second cast
    OperandFormat how;
    Packing packing; // with a kind, in place of all that
} RecipeRule;

struct Recipe {
    char name[48];
    const char *summary;
    bool from_file;
    cJSON *json;
    const Recipe *base; // whose rules come first, or NULL: without rules everything is fp32
    RecipeRule *rules;
    int rule_count;
    OptimizerKind optimizer;
    unsigned features;
    Recipe *next; // all stay until the process ends
};

// recipe_builtin.c
extern const int RECIPE_COUNT;
const Recipe *recipe_builtin(int index);
// In any letter case. NULL if there is none.
const Recipe *recipe_from_name(const char *name);

// recipe_file.c
bool recipe_names_file(const char *name);
// A built-in one, or a file.
bool recipe_find(const Recipe **, const char *name, Error *);
// Takes the JSON over. `path` is NULL for a built-in one.
bool recipe_from_json(const Recipe **, cJSON *, const char *path, Error *);

// recipe.c
SiteFormats recipe_site(const Recipe *, const ModelConfig *, const char *prefix, const char *role);
// Refuses a rule that matches no site of this model, a Hadamard transform that would not cancel, and an
// accumulator that is bound to overflow.
bool recipe_check(const Recipe *, const ModelConfig *, Error *);
