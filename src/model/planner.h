// These are the steps from which plan.c makes a model: a site's cast, a tensor's place, a matmul's operands.
#pragma once

#include "src/model/model.h"

typedef struct {
    Model *model;
    Arena *arena;
    Backend *backend;
    SiteList *listed; // If set, every site is added to it.
    void *shared[SHARED_KINDS];
    SharedKind kept;    // An activation that the backward pass reads goes here.
    int64_t layer_used; // This layer has taken so many bytes of SHARED_LAYER.
    int64_t site_count, scale_count, copy_count;
} Planner;

// A plan runs twice, and the first time it only measures.
static inline bool placing(const Planner *p) { return p->arena->base != NULL; }

SiteFormats formats_at(const Planner *, TensorId);
void list_site(Planner *, TensorId);

// Each of these adds a site, with counters of its own.
Cast plan_activation_cast(Planner *, TensorId, double values_per_token);
Cast plan_parameter_cast(Planner *, TensorId, int64_t values);
// The passes read this parameter as the master weights hold it.
void plan_uncast_parameter(Planner *, TensorId, Tensor source);

Tensor plan_tensor(Planner *, Cast, int64_t rows, int64_t cols, SharedKind);

// Two matmuls read a tensor. These arrays are indexed by the axis that each sums over.
typedef struct {
    MatmulKind matmuls[2];
    SharedKind memory[2]; // A cast that serves both goes where the one for the rows would.
} Readers;

// Adds the casts that those matmuls read, if the recipe has any.
MatmulInput plan_operands(Planner *, TensorId, Tensor source, Readers);
