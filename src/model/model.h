// The GPT. plan.c gives each tensor its format and its place in memory, and model.c runs the passes.
#pragma once

#include "src/architecture/parameters.h"
#include "src/model/layers.h"
#include "src/recipe/recipe.h"

typedef struct {
    Norm ln_1, ln_2;
    const Norm *next_norm; // the next layer's ln_1, or the model's ln_f
    Linear qkv, attn_proj, fc, mlp_proj;

    Tensor attn_input, attn_grad_input; // [R, 3D]: the output of qkv or of the QK norm, and its gradient
    float *logsumexp;                   // [R, heads]
    Cast scores, probs, grad_scores;
    KvCache cache;           // It has codes only in a model that was set up with a cache.
    int64_t first_parameter; // where the layer begins in the model's weights and gradients
} Layer;

typedef enum { SCALE_ROUND_UP, SCALE_ROUND_FLOOR } ScaleRounding;

// The user chooses these.
typedef struct {
    int64_t amax_history, amax_margin; // for delayed scales
    ScaleRounding scale_rounding;      // for block scales
    int64_t logit_rows;                // The head takes this many rows at a time; 0 for the default.
    bool recompute;                    // The backward pass repeats each layer's forward pass.
} ModelOptions;

// The trainer or the predictor works these out.
typedef struct {
    int64_t max_rows; // in one pass
    Format weights_format;
    int64_t padded_count; // the length of the array of parameters
    uint64_t seed;        // for stochastic rounding
    bool forward_only;    // No gradient gets any memory.
    KvCache cache; // With a capacity, each layer gets such a cache. With no format, it has the keys' own.
} ModelSetup;

// A tensor that lives only briefly shares its memory with the tensors of its kind in all layers.
typedef enum {
    SHARED_INPUT,   // a linear layer's input, until its operand casts are made
    SHARED_OPERAND, // the forward matmul's cast of an input, if the backward pass reads another
    SHARED_LAYER,   // all of one layer's activations, if no backward pass expects to find them

    SHARED_GRAD_BRANCH,     // the residual stream's gradient, rounded for a branch
    SHARED_GRAD_HIDDEN,     // the gradient of qkv, or of the MLP's hidden layer
    SHARED_GRAD_NORMED,     // the gradient of the QK norm's output
    SHARED_GRAD_INPUT,      // the gradient of a linear layer's input
    SHARED_GRAD_OPERAND,    // the cast of a grad_output for the input's gradient
    SHARED_GRAD_ALONG_ROWS, // its cast for the weight's gradient
    SHARED_KINDS,

    FIRST_SHARED_GRADIENT = SHARED_GRAD_BRANCH,
    PRIVATE = SHARED_KINDS, // The tensor has memory of its own.
} SharedKind;

struct Model {
    ModelConfig config;
    const Recipe *recipe;
    ModelOptions options;
    ModelSetup setup;

    int64_t parameter_count;
    Tensor weights;       // [1, padded_count]: the master weights, or what the ranks have gathered of them
    float *gradients;     // [padded_count], still multiplied by the loss scale
    PackedMatrix *packed; // the packed parameters of a quantized model, by their indices

    const float *wte, *wpe; // [V, D] and [positions, D]
    float *dwte, *dwpe;
    Layer *layers;
    Norm ln_f;
    Linear head;
    float *dresidual; // [R, D]: the residual stream's gradient

    // The passes read these working copies of parameters. AdamW can write the 16-bit ones as it goes.
    MatmulInput *weight_casts;
    int64_t weight_cast_count, weight_cast_bytes;
    WeightCopy *copies; // in the back end's memory
    int64_t copy_count;

    StepBlock state;   // the loss scale, each site's counts and the tensor scales, in the back end's memory
    Site *sites;       // [state.site_count]
    Name *scale_names; // [scale_count]: a checkpoint's name for each delayed scale, and "" for the others
    int64_t scale_count;

    int64_t padded_vocab;      // the columns of the logits, and the rows of the head's copy of its weight
    bool uses_side_stream;     // The weight gradients run beside the rest of the backward pass.
    int64_t emulated_operands; // The back end multiplies this many in a higher precision.
    int64_t shared_bytes[SHARED_KINDS];
};

// Whether AdamW can keep the copy up to date.
static inline bool is_16_bit_copy(const Tensor *source, const Tensor *copy) {
    return source->cast.format == FORMAT_FP32 && format_bytes(copy->cast.format) == 2;
}

// Returns NULL for a module that is no linear layer.
static inline const Linear *model_linear(const Model *m, Module module) {
    switch (module.id) {
    case MODULE_QKV: return &m->layers[module.layer].qkv;
    case MODULE_ATTN_PROJ: return &m->layers[module.layer].attn_proj;
    case MODULE_FC: return &m->layers[module.layer].fc;
    case MODULE_MLP_PROJ: return &m->layers[module.layer].mlp_proj;
    case MODULE_HEAD: return &m->head;
    default: return NULL;
    }
}

// plan.c

void model_create(Model *, const ModelConfig *, const Recipe *, const ModelOptions *, const ModelSetup *);
void model_destroy(Model *);
// Call this twice: with an empty arena to measure, and then with memory to place the tensors.
// The model must not move afterwards, since its parts point at each other.
void model_plan(Model *, Arena *, Backend *);
Extents model_extents(const Model *);
// The step state and the sites' counts lie in one piece of this size.
int64_t model_state_bytes(const Model *);

// Plans such a model without memory, and lists its sites. The caller frees the list's ids.
SiteList model_list_sites(const ModelConfig *, Backend *);
// Checks the recipe against that list.
bool model_check_recipe(const ModelConfig *, const Recipe *, RecipeUse, Backend *, Error *);

// model.c

// Rounds the master weights into their working copies. `copies_are_fresh` leaves out those that AdamW wrote.
void model_cast_weights(const Pass *, bool copies_are_fresh);
// Runs the forward pass and adds up the loss. A training pass goes on backward, and leaves the gradients.
void model_run(const Pass *);
// Returns the number of chunks in which the head takes that many rows.
int64_t model_head_chunks(const Model *, const Backend *, int64_t rows);

// Inference and calibration run the forward pass in pieces.

// Runs everything up to the head's input.
void model_forward(const Pass *);
// After that, writes the logits of at most `head.output.rows` rows to `head.output`.
void model_logits(const Pass *, int64_t first_row, int64_t rows);
// Starts the residual stream, in the first layer's `ln_1.input`.
void model_embed(const Pass *);

typedef enum {
    LAYER_IN_SEQUENCE, // The layer before has just run, and has applied this one's first norm.
    LAYER_ALONE,       // The layer starts from what lies in its `ln_1.input`.
    LAYER_INPUTS_ONLY, // It starts there too, and stops once all its linear layers have their inputs.
} LayerMode;
void layer_forward(const Pass *, const Layer *, LayerMode);
