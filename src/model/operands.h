// A matmul reads a tensor as it is stored, or it reads a cast of it, such as fp8 codes with a scale.
#pragma once

#include "src/model/pass.h"

typedef struct {
    Tensor source;
    // Two matmuls read each tensor, and they sum over different axes. These are indexed by that axis.
    // They differ if blocks or a Hadamard transform lie along it, or if only one matmul reads a cast.
    Tensor along[2];
    bool has_operand_cast; // `how` makes `along`. Otherwise that is the source, or a plain copy of it.
    OperandFormat how;
    uint64_t key; // This seeds the stochastic rounding.

    // In quantization-aware training, `along` is an fp32 weight with the values that packing would give it.
    Packing packing;
    bool out_major;
} MatmulInput;

static inline MatmulInput plain_input(Tensor source, Tensor copy) {
    return (MatmulInput){.source = source, .along = {copy, copy}};
}

// Whether the cast has one scale and the hardware's own rounding, so that it makes real fp8 codes.
bool operand_is_plain_fp8(const OperandFormat *);
// Whether two casts give the same values, which two stochastic ones never do.
bool operands_round_alike(const OperandFormat *, const OperandFormat *);
// Returns a format that holds the results of any other cast exactly.
Format operand_storage_format(const OperandFormat *);

// The operation that computes the source can write an fp8 cast as a byproduct. Returns that cast, or none.
Tensor operands_byproduct(const Pass *, const MatmulInput *);
// Makes the casts of the source that were no byproduct.
void operands_make(const Pass *, const MatmulInput *);
