// What a matmul reads of a tensor: the tensor itself, or the casts that the recipe makes of it.
#pragma once

#include "src/ranks/exchange.h"

typedef struct {
    Tensor source;
    // By the axis that is summed. They differ where blocks or a Hadamard transform lie along it, and where
    // only one of the two matmuls reads a quantized cast.
    Tensor along[2];
    bool quantized; // by `how`; otherwise `along` is the source, or a plain copy in another format
    OperandFormat how;
    uint64_t key;    // of its stochastic rounding
    Packing packing; // with a kind, `along` is an fp32 weight at the quantizer's levels
    bool out_major;
} MatmulInput;

static inline MatmulInput plain_input(Tensor source, Tensor copy) {
    return (MatmulInput){.source = source, .along = {copy, copy}};
}

// One scale and the hardware's own rounding: the cast that `cast_tensor` makes into real fp8.
bool operand_is_plain_fp8(const OperandFormat *);
// The format that holds the result of any other quantizer exactly.
Format operand_storage_format(const OperandFormat *);

// The circumstances of one cast.
typedef struct {
    Backend *backend;
    int64_t rows;
    bool counts, counts_operands;
    bool both_axes;            // otherwise only the sum over columns will follow
    uint64_t salt;             // tells apart the casts of one site within one step
    const int64_t *counter;    // and this, those of different steps
    const Exchange *amaxes_to; // if set, a scale that measures its tensor takes the largest amax of all ranks
    bool histories_are_empty;  // so that delayed scales measure too
    bool scales_are_ready;     // no delayed scale has to measure its tensor
} CastContext;

// The cast that the source's own operation should make as a byproduct, or none.
Tensor operands_byproduct(const MatmulInput *, const CastContext *);
// Brings the rest of `along` up to date with the source.
void operands_make(const MatmulInput *, const CastContext *);
