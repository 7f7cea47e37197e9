#include "src/architecture/site.h"

#include <fnmatch.h>
#include <stdlib.h>

int site_layer(const Site *site) {
    return strncmp(site->name, "h.", 2) == 0 ? (int)strtol(site->name + 2, NULL, 10) : -1;
}

const char *site_operation(const Site *site) {
    static const char *const OPERATIONS[][2] = {
        {"h.0.ln_1.residual", "the embedded input"},
        {"*.residual", "the sum into the residual stream"},
        {"*.weight", "the cast of the weights"},
        {"*.bias", "the cast of the bias"},
        {"*.attn.c_proj.input", "attention"},
        {"*.mlp.c_proj.input", "GELU"},
        {"*.input", "LayerNorm"},
        {"*.qk_norm.output", "the QK norm"},
        {"*.output", "the matmul"},
        {"*.scores", "the product of queries and keys"},
        {"*.probs", "the softmax"},
        {"lm_head.grad_output", "the gradient of the loss"},
        {"*.grad_weight", "the matmul for the weight gradient"},
        {"*.grad_input", "the matmul for the input gradient"},
        {"*.grad_bias", "the sum for the bias gradient"},
        {"*.c_fc.grad_output", "GELU's derivative"},
        {"*.c_proj.grad_output", "LayerNorm's derivative"},
        {"*.grad_residual", "LayerNorm's derivative"},
        {"*", "attention's derivative"},
    };
    int i = 0;
    while (fnmatch(OPERATIONS[i][0], site->name, 0) != 0) i++;
    return OPERATIONS[i][1];
}
