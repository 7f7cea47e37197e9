// A cast of the model as people know it. The model lists them in the order of the forward pass, with the
// gradients' in reverse, beside the counts in the back end's memory.
#pragma once

#include "kernels/numerics/operand_format.h"
#include "kernels/tensor.h"

typedef struct {
    char name[64];  // h.1.mlp.c_fc.grad_output
    int role_start; // in the name
    Format format;
    Scaling scaling;
    bool second; // a further cast of the same site, which only the matmuls read
    // The values that it sees: so many for each token, and so many for each pass.
    double per_token, per_pass;
    Tensor parameter; // has data if the passes read the master as it is, so that no cast runs
} Site;

static inline const char *site_role(const Site *site) { return site->name + site->role_start; }
// -1 outside the blocks.
int site_layer(const Site *);
// What computes its values, such as "GELU".
const char *site_operation(const Site *);
