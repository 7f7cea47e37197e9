// The steps of planning a model: a site's cast, a tensor's place, a matmul's operands.
#pragma once

#include "src/model/model.h"

typedef struct {
    Model *model;
    Arena *arena;
    Backend *backend;
    Parameter parameter; // the latest one taken from the table
    void *shared[SHARED_KINDS];
    SharedKind kept;    // where an activation goes that the backward pass reads
    int64_t layer_used; // of SHARED_LAYER, by this layer
    int64_t site_count, scale_count, copy_count;
} Planner;

#define PRIVATE SHARED_KINDS // in place of a kind: the tensor has memory of its own

// A plan runs twice, and the first time it only measures.
static inline bool placing(const Planner *p) { return p->arena->base != NULL; }

SiteFormats formats_at(const Planner *, const char *prefix, const char *role);
// Every site gets counters of its own. It sees `per_token` values for each token, and `per_pass` in each
// pass.
Cast plan_cast(Planner *, const char *prefix, const char *role, double per_token, int64_t per_pass);
// The site of a parameter that is read as the master holds it.
void plan_uncast_parameter(Planner *, Tensor source, const char *role);
Tensor plan_tensor(Planner *, Cast, int64_t rows, int64_t cols, SharedKind);

// Adds the casts that the matmuls read, where the recipe has any. `matmuls` says which of them sums over each
// axis. `kind` is where the cast that is summed over columns goes if another is kept for the rows, and
// `rows_kind` where that other one goes.
MatmulInput plan_operands(Planner *, Tensor source, const char *prefix, const char *role,
                          const MatmulKind matmuls[2], SharedKind kind, SharedKind rows_kind);
