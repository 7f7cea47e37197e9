#include "kernels/cpu/vector/operations.h"

void PER_ISA(cpu_operations)(Backend *backend) {
    backend->cast_tensor = cpu_cast_tensor;
    backend->cast_operand = cpu_cast_operand;
    backend->low_precision_adamw = cpu_low_precision_adamw;
    backend->round_weights = cpu_round_weights;
    backend->matmul = cpu_matmul;
    backend->byproducts = cpu_byproducts;
    backend->embed_forward = cpu_embed_forward;
    backend->embed_backward = cpu_embed_backward;
    backend->layernorm_forward = cpu_layernorm_forward;
    backend->layernorm_backward = cpu_layernorm_backward;
    backend->qk_norm_forward = cpu_qk_norm_forward;
    backend->qk_norm_backward = cpu_qk_norm_backward;
    backend->rotary_forward = cpu_rotary_forward;
    backend->rotary_backward = cpu_rotary_backward;
    backend->swiglu_forward = cpu_swiglu_forward;
    backend->swiglu_backward = cpu_swiglu_backward;
    backend->attention_forward = cpu_attention_forward;
    backend->attention_backward = cpu_attention_backward;
    backend->attention_cached = cpu_attention_cached;
    backend->cross_entropy = cpu_cross_entropy;
    backend->sum_rows = cpu_sum_rows;
    backend->encode_comm_blocks = cpu_encode_comm_blocks;
    backend->decode_comm_blocks = cpu_decode_comm_blocks;
    backend->inject_overflow = cpu_inject_overflow;
    backend->gradient_stats = cpu_gradient_stats;
    backend->finish_step = cpu_finish_step;
    backend->adamw = cpu_adamw;
    backend->muon = cpu_muon;
    backend->combine = cpu_combine;
}
