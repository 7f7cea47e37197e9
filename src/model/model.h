// The GPT: where its tensors lie (model_plan.c), and its forward and backward passes (model.c).
// The recipe shows only in the formats of the tensors and casts below. The passes never ask which it is.
#pragma once

#include "src/architecture/parameters.h"
#include "src/architecture/site.h"
#include "src/model/operands.h"
#include "src/recipe/recipe.h"

typedef struct {
    MatmulInput input; // [R, in]
    Tensor bias;
    MatmulInput weight;  // the source is in the model's `weights`
    PackedMatrix packed; // stands for it in a quantized model
    bool out_major;      // the weight is [out, in], not [in, out]
    Tensor output;       // [R, out]; without data where it goes straight into the residual stream
    MatmulInput grad_output;
    Tensor grad_input; // without data where it goes straight through GELU
    Cast grad_weight, grad_bias;
    Format accumulator; // of its three matmuls; 0 for fp32
    float *dweight, *dbias;
} Linear;

typedef struct {
    float *input;                 // [R, D]: the residual stream, as it reaches this norm
    Cast residual, grad_residual; // of that and its gradient, which are stored in fp32 even so
    float *mean, *rstd;
    const float *weight, *bias;
    float *dweight, *dbias;
} Norm;

typedef struct {
    Norm ln_1, ln_2;
    Linear qkv, attn_proj, fc, mlp_proj;
    Tensor attn_input, attn_grad_input; // qkv's output and its gradient, or the QK norm's
    float *logsumexp;
    Cast scores, probs, grad_scores;
    KvCache cache; // has codes if the options ask for it
} Layer;

// Tensors that live only briefly share memory with their kind in all layers.
typedef enum {
    SHARED_INPUT,        // a linear layer's input, until it is quantized
    SHARED_OPERAND,      // a quantized input, where the backward pass reads another copy
    SHARED_LAYER,        // all of one layer's activations, where no backward pass counts on finding them
    SHARED_GRAD_BRANCH,  // the residual stream's gradient, rounded for a branch
    SHARED_GRAD_WIDE,    // of qkv and of the MLP's hidden layer
    SHARED_GRAD_NORMED,  // of the QK norm's output
    SHARED_GRAD_INPUT,   // of a linear layer's input
    SHARED_GRAD_OPERAND, // a quantized gradient
    SHARED_GRAD_ALONG_ROWS,
    SHARED_KINDS,
} SharedKind;

// What the plan takes from the settings and the trainer.
typedef struct {
    int64_t max_rows; // of one pass
    Format weights_format;
    int64_t padded_count; // of the parameters
    uint64_t seed;
    int amax_history, amax_margin;
    bool floor_units;
    int64_t logit_rows; // the head takes a pass's rows that many at a time; 0 for the default
    bool recompute;     // the backward pass repeats each layer's forward pass
    bool forward_only;  // there is no memory for any gradient
    KvCache cache;      // with a capacity, each layer gets one like it; with no format, in that of its keys
} ModelOptions;

typedef struct {
    ModelConfig config;
    const Recipe *recipe;
    ModelOptions options;
    int64_t max_rows; // of one pass

    int64_t parameter_count;
    // All parameters, in the order of their table, and any padding: the master, or what ranks gathered of it.
    Tensor weights;
    float *gradients;
    MatmulInput *casts; // of the parameters that the passes read in another format
    int64_t cast_count, cast_bytes;
    PackedMatrix *packed; // of a quantized model, by the number of the parameter
    const float *wte, *wpe;
    float *dwte, *dwpe;
    Layer *layers;
    Norm ln_f;
    Linear head;
    float *dresidual;          // [R, D]
    int64_t padded_vocab;      // the columns of the logits, and the rows of the head's copy of its weight
    bool uses_side_stream;     // the weight gradients run beside the rest of the backward pass
    int64_t emulated_operands; // of the linear layers

    StepBlock state;
    Site *sites; // as many as the state has
    int64_t scale_count;
    char (*scaled_sites)[64]; // the name of each scale that has a history, or ""
    WeightCopy *copies;       // of the parameters that are rounded without a scale
    int64_t copy_count;
    int64_t shared_bytes[SHARED_KINDS];
} Model;

// One trip of some sequences through the model.
typedef struct {
    Backend *backend;
    const Model *model;
    const int32_t *inputs, *targets; // [rows]
    const int32_t *order;            // for training: the rows, stably sorted by their inputs
    int64_t rows;
    int64_t position;          // with caches, the rows are one sequence's tokens from there on
    bool training;             // otherwise the pass leaves no gradient and no count
    bool repeating;            // it is a layer's second forward pass, which counts nothing
    bool counting;             // otherwise only the scaled casts count, which need it for their scales
    bool counts_fp32_sites;    // the sites that are fp32 count too, in a format that changes no value
    bool overwrites;           // it is a step's first, and does not add to the gradients that it finds
    float gradient_factor;     // on the gradient of each token's loss, besides the loss scale
    double *loss_sum;          // the tokens' losses are added to it
    Exchange *gradients_to;    // if set, it is told of each layer whose gradients are complete
    const Exchange *amaxes_to; // these four are as in an CastContext
    bool histories_are_empty, scales_are_ready;
    uint64_t salt;
} Pass;

// Whether AdamW can keep the copy up to date.
static inline bool is_16_bit_copy(const Tensor *source, const Tensor *copy) {
    return source->cast.format == FORMAT_FP32 && format_bytes(copy->cast.format) == 2;
}

// All but the weights' format and count.
ModelOptions model_options_of(const Settings *, int64_t max_rows);
void model_create(Model *, const ModelConfig *, const Recipe *, const ModelOptions *);
void model_destroy(Model *);
Extents model_extents(const Model *);
// Of the step state and the sites, which lie in one piece.
int64_t model_state_bytes(const Model *);

// Call it with a measuring arena first. Once it has memory, it also sets up the sites' state there.
void model_plan(Model *, Arena *, Backend *);

// Rounds the master weights to what the matmuls read. Needed after each change of them, but for the
// narrow copies where AdamW has already written those.
void model_cast_weights(const Pass *, bool copies_are_fresh);
// Up to the head's input.
void model_forward(const Pass *);
// The same in pieces, each of which starts from what lies in a layer's `ln_1.input`. The beginning of a layer
// leaves the inputs of all its linear layers.
void model_embed(const Pass *);
void model_begin_layer(const Pass *, int64_t layer);
void model_end_layer(const Pass *, int64_t layer);
// After that, the logits of at most `head.output.rows` rows, into `head.output`.
void model_logits(const Pass *, int64_t first_row, int64_t rows);
// The forward pass and the loss. A training pass goes on backward, into the gradients.
void model_run(const Pass *);
