#include "src/architecture/modules.h"

#define NORM(name_)                                                                                          \
    { .name = (name_), .kind = KIND_NORM, .outputs = DIM_WIDTH }
#define LINEAR(name_, in, out)                                                                               \
    .name = (name_), .kind = KIND_LINEAR, .inputs = (in), .outputs = (out), .output_from = "the matmul"

// clang-format off
const ModuleInfo MODULES[MODULE_COUNT] = {
    [MODULE_TOKENS] = {"wte", KIND_EMBEDDING, .inputs = DIM_WIDTH, .outputs = DIM_VOCAB, .out_major = true},
    [MODULE_POSITIONS] = {"wpe", KIND_EMBEDDING, .inputs = DIM_WIDTH, .outputs = DIM_POSITIONS, .out_major = true},

    [MODULE_ATTN_NORM] = NORM("ln_1"),
    [MODULE_QKV] = {LINEAR("attn.c_attn", DIM_WIDTH, DIM_QKV),
                    .input_from = "LayerNorm", .grad_output_from = "attention's derivative"},
    [MODULE_QK_NORM] = {"attn.qk_norm", KIND_NO_PARAMETERS,
                        .output_from = "the QK norm", .grad_output_from = "attention's derivative"},
    [MODULE_ATTENTION] = {"attn", .kind = KIND_NO_PARAMETERS},
    [MODULE_ATTN_PROJ] = {LINEAR("attn.c_proj", DIM_WIDTH, DIM_WIDTH), .ends_branch = true,
                          .input_from = "attention", .grad_output_from = "LayerNorm's derivative"},
    [MODULE_MLP_NORM] = NORM("ln_2"),
    [MODULE_FC] = {LINEAR("mlp.c_fc", DIM_WIDTH, DIM_MLP),
                   .input_from = "LayerNorm", .grad_output_from = "GELU's derivative"},
    [MODULE_MLP_PROJ] = {LINEAR("mlp.c_proj", DIM_MLP, DIM_WIDTH), .ends_branch = true,
                         .input_from = "GELU", .grad_output_from = "LayerNorm's derivative"},

    [MODULE_FINAL_NORM] = NORM("ln_f"),
    [MODULE_HEAD] = {LINEAR("lm_head", DIM_WIDTH, DIM_VOCAB), .out_major = true,
                     .input_from = "LayerNorm", .grad_output_from = "the gradient of the loss"},
};

const RoleInfo ROLES[ROLE_COUNT] = {
    [ROLE_WEIGHT] = {"weight", .is_parameter = true, .read_by = MATMUL_FORWARD | MATMUL_GRAD_INPUT,
                     .computed_by = "the cast of the weights"},
    [ROLE_BIAS] = {"bias", .is_parameter = true, .computed_by = "the cast of the bias"},
    [ROLE_INPUT] = {"input", .read_by = MATMUL_FORWARD | MATMUL_GRAD_WEIGHT},
    [ROLE_OUTPUT] = {.name = "output"},
    [ROLE_ACCUMULATOR] = {"accumulator", .opt_in = "accumulator", .computed_by = "the matmul"},
    [ROLE_SCORES] = {"scores", .opt_in = "scores", .computed_by = "the product of queries and keys"},
    [ROLE_PROBS] = {"probs", .computed_by = "the softmax"},
    [ROLE_RESIDUAL] = {"residual", .opt_in = "residual", .computed_by = "the sum into the residual stream"},
    [ROLE_GRAD_OUTPUT] = {"grad_output", .is_gradient = true, .read_by = MATMUL_GRAD_INPUT | MATMUL_GRAD_WEIGHT},
    [ROLE_GRAD_INPUT] = {"grad_input", .is_gradient = true, .computed_by = "the matmul for the input gradient"},
    [ROLE_GRAD_WEIGHT] = {"grad_weight", .is_gradient = true, .computed_by = "the matmul for the weight gradient"},
    [ROLE_GRAD_BIAS] = {"grad_bias", .is_gradient = true, .computed_by = "the sum for the bias gradient"},
    [ROLE_GRAD_SCORES] = {"grad_scores", .is_gradient = true, .computed_by = "attention's derivative"},
    [ROLE_GRAD_RESIDUAL] = {"grad_residual", .is_gradient = true, .opt_in = "residual",
                            .computed_by = "LayerNorm's derivative"},
};
// clang-format on

const Choice MATMULS[] = {
    {"forward", MATMUL_FORWARD}, {"grad_input", MATMUL_GRAD_INPUT}, {"grad_weight", MATMUL_GRAD_WEIGHT}, {0}};

int64_t dimension_size(Dimension dimension, const ModelConfig *c) {
    switch (dimension) {
    case DIM_WIDTH: return c->width;
    case DIM_QKV: return 3 * c->width;
    case DIM_MLP: return config_mlp_width(c);
    case DIM_VOCAB: return c->vocab;
    case DIM_POSITIONS: return c->positions;
    default: return 1;
    }
}

Name module_name(Module m) {
    Name name;
    if (m.layer == NO_LAYER)
        snprintf(name.text, sizeof name.text, "%s", MODULES[m.id].name);
    else
        snprintf(name.text, sizeof name.text, "h.%d.%s", m.layer, MODULES[m.id].name);
    return name;
}

Name tensor_name(TensorId id) {
    Name name;
    snprintf(name.text, sizeof name.text, "%.44s.%s", module_name(id.module).text, ROLES[id.role].name);
    return name;
}

const char *tensor_operation(TensorId id) {
    const ModuleInfo *module = &MODULES[id.module.id];
    if (id.role == ROLE_RESIDUAL && id.module.id == FIRST_IN_LAYER && id.module.layer == 0)
        return "the embedded input";
    switch (id.role) {
    case ROLE_INPUT: return module->input_from;
    case ROLE_OUTPUT: return module->output_from;
    case ROLE_GRAD_OUTPUT: return module->grad_output_from;
    default: return ROLES[id.role].computed_by;
    }
}

unsigned tensor_read_by(TensorId id) {
    return MODULES[id.module.id].kind == KIND_LINEAR ? ROLES[id.role].read_by : 0;
}
