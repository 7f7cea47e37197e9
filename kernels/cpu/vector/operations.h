// These are the operations of one instruction set's build of this folder. kernels/backend.h describes each.
#pragma once

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector/simd.h"

#define cpu_cast_tensor PER_ISA(cpu_cast_tensor)
#define cpu_cast_saturating PER_ISA(cpu_cast_saturating)
#define cpu_cast_operand PER_ISA(cpu_cast_operand)
#define cpu_low_precision_adamw PER_ISA(cpu_low_precision_adamw)
#define cpu_matmul PER_ISA(cpu_matmul)
#define cpu_round_weights PER_ISA(cpu_round_weights)
#define cpu_packed_matmul PER_ISA(cpu_packed_matmul)
#define cpu_matvec PER_ISA(cpu_matvec)
#define cpu_attention_cached PER_ISA(cpu_attention_cached)
#define cpu_attention_of_prompt PER_ISA(cpu_attention_of_prompt)
#define cpu_byproducts PER_ISA(cpu_byproducts)
#define cpu_embed_forward PER_ISA(cpu_embed_forward)
#define cpu_embed_backward PER_ISA(cpu_embed_backward)
#define cpu_layernorm_forward PER_ISA(cpu_layernorm_forward)
#define cpu_layernorm_backward PER_ISA(cpu_layernorm_backward)
#define cpu_qk_norm_forward PER_ISA(cpu_qk_norm_forward)
#define cpu_qk_norm_backward PER_ISA(cpu_qk_norm_backward)
#define cpu_rotary_forward PER_ISA(cpu_rotary_forward)
#define cpu_rotary_backward PER_ISA(cpu_rotary_backward)
#define cpu_swiglu_forward PER_ISA(cpu_swiglu_forward)
#define cpu_swiglu_backward PER_ISA(cpu_swiglu_backward)
#define cpu_attention_forward PER_ISA(cpu_attention_forward)
#define cpu_attention_backward PER_ISA(cpu_attention_backward)
#define cpu_cross_entropy PER_ISA(cpu_cross_entropy)
#define cpu_sum_rows PER_ISA(cpu_sum_rows)
#define cpu_encode_comm_blocks PER_ISA(cpu_encode_comm_blocks)
#define cpu_decode_comm_blocks PER_ISA(cpu_decode_comm_blocks)
#define cpu_inject_overflow PER_ISA(cpu_inject_overflow)
#define cpu_gradient_stats PER_ISA(cpu_gradient_stats)
#define cpu_finish_step PER_ISA(cpu_finish_step)
#define cpu_adamw PER_ISA(cpu_adamw)
#define cpu_muon PER_ISA(cpu_muon)
#define cpu_combine PER_ISA(cpu_combine)

void cpu_cast_tensor(Backend *, const Tensor *out, const Tensor *in);
void cpu_cast_saturating(Backend *, const Tensor *out, const Tensor *in); // for an operand without scales
void cpu_cast_operand(Backend *, const OperandCast *);
void cpu_low_precision_adamw(Backend *, const LowPrecisionAdamW *);
void cpu_matmul(Backend *, const Matmul *);
void cpu_round_weights(Backend *, const WeightRounding *);
// `cpu_matmul` calls these for two special cases, and then runs the norm and the byproducts itself.
void cpu_packed_matmul(const Cpu *, const Matmul *);
void cpu_matvec(const Cpu *, const Matmul *);
void cpu_byproducts(Backend *, const Byproducts *, const Tensor *in);
void cpu_embed_forward(Backend *, float *out, const float *token_table, const float *position_table,
                       const Embedding *);
void cpu_embed_backward(Backend *, float *dtoken_table, float *dposition_table, const float *dout,
                        const Embedding *);
void cpu_layernorm_forward(Backend *, const LayerNorm *);
void cpu_layernorm_backward(Backend *, const LayerNormGradients *, const LayerNorm *);
void cpu_qk_norm_forward(Backend *, const Tensor *out, const Tensor *qkv, int64_t heads);
void cpu_qk_norm_backward(Backend *, const Tensor *dqkv, const Tensor *dout, const Tensor *qkv,
                          int64_t heads);
void cpu_rotary_forward(Backend *, const Rotary *);
void cpu_rotary_backward(Backend *, const RotaryGradients *, const Rotary *);
void cpu_swiglu_forward(Backend *, const SwiGlu *);
void cpu_swiglu_backward(Backend *, const SwiGluGradients *, const SwiGlu *);
void cpu_attention_forward(Backend *, const Attention *);
void cpu_attention_backward(Backend *, const Tensor *dqkv, Cast dscores, const Tensor *dout,
                            const Attention *);
void cpu_attention_cached(Backend *, const Attention *, const KvCache *, int64_t first);
// `cpu_attention_cached` calls this for many queries, once it has appended their keys and values.
void cpu_attention_of_prompt(const Cpu *, const Attention *, const KvCache *, int64_t first);
void cpu_cross_entropy(Backend *, const CrossEntropy *);
void cpu_sum_rows(Backend *, float *sums, const Tensor *in);
void cpu_encode_comm_blocks(Backend *, CommBlock *, const float *values, int64_t count);
void cpu_decode_comm_blocks(Backend *, uint16_t *bf16, const CommBlock *, int64_t count);
void cpu_inject_overflow(Backend *, float *gradient, const int32_t *wanted);
void cpu_gradient_stats(Backend *, GradientStats *, const float *gradients, int64_t count);
void cpu_finish_step(Backend *, const StepBlock *, const StepRules *);
void cpu_adamw(Backend *, const AdamW *);
void cpu_muon(Backend *, const MuonMatrix *, MuonStage);
void cpu_combine(Backend *, const Tensor *out, float a, const Tensor *x, float b, const Tensor *y);
