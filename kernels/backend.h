// The operations that a back end provides. The model is written once, over this table.
//
// Shapes: B sequences of T tokens make R = B * T rows; D is the width, H the heads, V the vocabulary.
// Outputs come first. Sums are taken in fp32 or wider, in an order that does not depend on the thread count.
// Operations take effect in the order of the calls, and `download` waits for all that came before it.
#pragma once

#include <stddef.h>

#include "kernels/collectives.h"
#include "kernels/error.h"
#include "kernels/numerics/cache.h"
#include "kernels/numerics/comm_block.h"
#include "kernels/numerics/low_precision_adamw.h"
#include "kernels/numerics/packed.h"
#include "kernels/numerics/step.h"
#include "kernels/tensor.h"

#define LAYERNORM_EPSILON 1e-5f
#define QK_NORM_EPSILON 1e-6f
enum { ARENA_ALIGNMENT = 256, ACCUMULATOR_STEP = 16, REPLAY_KEYS = 4, MAILBOXES = 2 };

// The sums down a tensor's first `count` columns, which are a bias's gradient.
typedef struct {
    float *data; // [count], or NULL; complete after `finish_sums`
    int64_t count;
    Cast cast;      // of each sum
    bool overwrite; // otherwise the sums are added to `data`
} ColumnSums;

// What an operation also makes of its rounded result, so that no other pass has to read that. Each may be
// none.
typedef struct {
    // What `cast_tensor` would write, under a delayed scale that is ready. It may take the place of an
    // operand of the same operation, which then need not store the result itself.
    Tensor fp8;
    ColumnSums sums;
} Byproducts;

typedef struct {
    Tensor out;         // [R, D]
    float *mean, *rstd; // [R]: written by forward, read by backward
    const float *input; // [R, D]
    const float *weight, *bias;
    Byproducts also; // of `out`
} LayerNorm;

// What becomes of p, the rounded product. `out` and `aux` are rounded by their own casts when written.
typedef enum {
    EPILOGUE_STORE,         // out = p; out is stored in the product's format
    EPILOGUE_ADD,           // out = aux + p; both are fp32, and aux may be `out` or none
    EPILOGUE_GELU,          // aux = p, stored in the product's format; out = gelu(p)
    EPILOGUE_GELU_BACKWARD, // out = p * gelu'(aux)
} Epilogue;

// p[M, N] = product(a[M, K] . b[K, N] + bias[N])
typedef struct {
    Tensor out, aux; // [M, N]
    Operand a, b;
    Tensor bias; // [1, N], or none
    Cast product;
    Epilogue epilogue;
    const LayerNorm *norm; // after EPILOGUE_ADD, the forward pass of a norm whose input is `out`; or NULL
    Format accumulator;    // if not 0, the running sum is rounded to it after every ACCUMULATOR_STEP products
    bool tanh_gelu;        // the epilogue's GELU is GPT-2's approximation
    PackedMatrix packed;   // if it has words, it stands for b, and `a` is fp32 and summed over its columns
    Byproducts also;       // of `out`, after either GELU epilogue
} Matmul;

// Each fp32 weight becomes what packing it to nearest would make of it.
typedef struct {
    float *out;
    const float *in;
    int64_t inputs, outputs, input_step, output_step;
    Packing packing;
} WeightRounding;

// out = `in` as rounded by `how`, for a matmul that sums along `axis`. out's format holds code * unit
// exactly, its counts are the rounding's, and its scale is the tensor scale.
typedef struct {
    Tensor out, in;
    OperandFormat how;
    SummedAxis axis;
    uint64_t key; // element i draws random_word(random_key(key, *counter), i)
    const int64_t *counter;
    // From the same reading of `in`, its cast for a sum over rows; or none. It needs both results to be
    // codes, rounded to nearest with no tensor scale, and `axis` to be the columns.
    Tensor along_rows;
} OperandCast;

// out[r] = gain * (token_table[tokens[r]] + position_table[r % T])
typedef struct {
    const int32_t *tokens; // [R]
    int64_t rows, context, width, vocab;
    float gain;
    PackedMatrix packed;  // if it has words, it stands for the token table, with an output per token
    const int32_t *order; // [R], for the backward pass: the rows, stably sorted by their tokens
} Embedding;

typedef struct {
    float *dresidual;       // [R, D]: the input's gradient
    bool accumulate;        // add to dresidual, where the input also went round the branch
    Tensor rounded_copy;    // a rounded copy of the new dresidual, or none
    float *dweight, *dbias; // [D]; complete after `finish_sums`
    Tensor dout;            // [R, D]
    bool overwrite;         // otherwise dweight and dbias are added to
    Byproducts also;        // of `rounded_copy`, or without that of dresidual
} LayerNormGradients;

// Causal attention, fused: the scores and the probabilities are never stored.
typedef struct {
    Tensor out;       // [R, D]
    float *logsumexp; // [B, H, T]: written by forward, read by backward
    Tensor qkv;       // [R, 3D]: q, k and v side by side, each split into heads
    int64_t context, heads;
    float scale; // on q . k
    Cast probabilities;
    Cast scores; // of q . k, before the scale
} Attention;

typedef struct {
    double *loss_sum; // the rows' losses are added to it
    Tensor dlogits; // [R, V] = (softmax - one-hot) * gradient_factor * *loss_scale; may be none, or `logits`
    Tensor logits;  // [R, V]
    const int32_t *targets;
    float gradient_factor;
    const float *loss_scale;
    int64_t padding; // the last columns are no classes, and get a gradient of zero; see `logits_multiple`
} CrossEntropy;

// Parameters `first` to `first + count - 1`, as the matmuls read them: in a 16-bit format with no scale.
typedef struct {
    int64_t first, count;
    void *data;
    Format format;
} WeightCopy;

// Applies step->adam, unless the step was skipped, and rounds the new weights into their copies.
typedef struct {
    float *weights, *m, *v; // [count]
    const float *gradients;
    int64_t count;
    const StepState *step;
    const WeightCopy *copies; // in ascending order
    int64_t copy_count;
    const uint8_t *no_decay_mask; // a bit for each weight that does not decay, or NULL
} AdamW;

// The same on arrays that are stored as `kind` says, and with no copies.
typedef struct {
    void *weights, *m, *v;
    void *compensation; // for Kahan's summation, in the weights' format; else NULL
    const float *gradients;
    int64_t count;
    const StepState *step;
    OptimizerKind kind;
    uint64_t key; // element i draws random_word(random_key(key, step->updates), i)
    const uint8_t *no_decay_mask;
} LowPrecisionAdamW;

// The step state, as pointers into one block.
typedef struct {
    StepState *step;
    SiteState *sites;
    DelayedScale *scales;
    int64_t site_count;
    Peers peers;
} StepBlock;

// The largest sizes that the operations will meet, from which a back end sizes its scratch memory.
typedef struct {
    int64_t rows, context, width, heads, vocab;
    int64_t widest_layer; // the most columns of any tensor but the logits
    bool side_stream_matmuls;
} Extents;

typedef struct Backend Backend;
struct Backend {
    const char *device;        // as --device spells it
    char isa[32];              // the instruction set in use
    char description[160];     // for a person
    int threads;               // of the CPU; 0 on another device
    int64_t memory_bytes;      // the most that `reserve` could get
    bool asynchronous;         // operations return before they have run
    bool transposes_fp8;       // its matmuls are faster if fp8 tensors have their transposed copies
    int64_t count_every;       // how many steps apart it is worth counting the unscaled casts
    int64_t logits_at_once;    // about how many the head should make at a time
    int64_t logits_multiple;   // its matmuls are faster if both sizes of the logits are multiples of this
    int64_t side_stream_below; // with fewer values in a [R, D] tensor, one operation does not fill the device
    Collectives *collectives;  // on its own memory; NULL until `connect`

    void (*close)(Backend *);
    // Joins the other ranks' back ends, by way of collectives on host memory.
    bool (*connect)(Backend *, Collectives *host, Error *);
    // Whether matmuls of that format run in a wider one's arithmetic.
    bool (*emulates)(const Backend *, Format);
    // The size of an operand with `lines` lines of `depth` summed values, as its blocks' codes and units. It
    // is 0 if the matmuls cannot multiply such codes.
    int64_t (*block_code_bytes)(const Backend *, const OperandFormat *, int64_t lines, int64_t depth);

    // One arena at a time: `bytes` of zeros for the caller, and `scratch_bytes` behind them for the back end.
    int64_t (*scratch_bytes)(const Backend *, const Extents *);
    bool (*reserve)(Backend *, void **arena, int64_t bytes, const Extents *, Error *);
    void (*release)(Backend *);

    void (*upload)(Backend *, void *to, const void *host, int64_t bytes);
    bool (*download)(Backend *, void *host, const void *from, int64_t bytes, Error *);
    // Waits for all operations so far, and reports any that has failed.
    bool (*synchronize)(Backend *, Error *);
    void (*zero)(Backend *, void *memory, int64_t bytes);
    void (*copy)(Backend *, void *to, const void *from, int64_t bytes);
    // A download in two halves, so that more work can be queued in between. `collect` waits only for its
    // post.
    void (*post)(Backend *, int mailbox, const StepRecord *from);
    bool (*collect)(Backend *, int mailbox, StepRecord *host, Error *);
    // Has the effect of work(argument), which may not upload or download. Until `release`, the work of one
    // key must always be the same operations on the same operands: a back end may record it once and replay
    // that.
    void (*replay)(Backend *, int key, void (*work)(void *), void *argument);
    // Lets work(argument) run after all earlier operations, but beside the later ones, until
    // `join_side_stream`. It may use the collectives, `copy`, `sum_rows`, unscaled casts, and matmuls if the
    // extents say so.
    void (*on_side_stream)(Backend *, void (*work)(void *), void *argument);
    void (*join_side_stream)(Backend *);

    // Rounds `in` to out's format. If out has a scale, it multiplies by that first and saturates.
    void (*cast_tensor)(Backend *, const Tensor *out, const Tensor *in);
    void (*cast_operand)(Backend *, const OperandCast *);
    void (*round_weights)(Backend *, const WeightRounding *);
    void (*matmul)(Backend *, const Matmul *);
    // For a tensor whose own operation makes none.
    void (*byproducts)(Backend *, const Byproducts *, const Tensor *in);
    // A back end may put off the last stage of column sums until this call, and then do many at once.
    void (*finish_sums)(Backend *);

    void (*embed_forward)(Backend *, float *out, const float *token_table, const float *position_table,
                          const Embedding *);
    void (*embed_backward)(Backend *, float *dtoken_table, float *dposition_table, const float *dout,
                           const Embedding *);
    void (*layernorm_forward)(Backend *, const LayerNorm *);
    void (*layernorm_backward)(Backend *, const LayerNormGradients *, const LayerNorm *);
    // RMS-normalizes each head's q and k, and copies v. All tensors are [R, 3D].
    void (*qk_norm_forward)(Backend *, const Tensor *out, const Tensor *qkv, int64_t heads);
    void (*qk_norm_backward)(Backend *, const Tensor *dqkv, const Tensor *dout, const Tensor *qkv,
                             int64_t heads);
    void (*attention_forward)(Backend *, const Attention *);
    void (*attention_backward)(Backend *, const Tensor *dqkv, Cast dscores, const Tensor *dout,
                               const Attention *);
    // The rows are one sequence's tokens from position `first`. Their keys and values join the cache, and
    // they attend to that. It counts nothing, and writes no logsumexp.
    void (*attention_cached)(Backend *, const Attention *, const KvCache *, int64_t first);
    void (*cross_entropy)(Backend *, const CrossEntropy *);

    // sums[N] = the sum of in's few rows, in order
    void (*sum_rows)(Backend *, float *sums, const Tensor *in);
    // `count` is of blocks.
    void (*encode_comm_blocks)(Backend *, CommBlock *, const float *values, int64_t count);
    void (*decode_comm_blocks)(Backend *, uint16_t *bf16, const CommBlock *, int64_t count);

    // *gradient = infinity, if *wanted is not 0.
    void (*inject_overflow)(Backend *, float *gradient, const int32_t *wanted);
    void (*gradient_stats)(Backend *, GradientStats *, const float *gradients, int64_t count);
    // Applies the rules of numerics/step.h: writes the record, moves the scales, clears the counts.
    void (*finish_step)(Backend *, const StepBlock *, const StepRules *);
    void (*adamw)(Backend *, const AdamW *);
    void (*low_precision_adamw)(Backend *, const LowPrecisionAdamW *);
};

// `isa` is "auto" or an instruction set's name.
bool cpu_backend_open(Backend **, const char *isa, int threads, Error *);
// Whether an NVIDIA driver is installed. It is false in a build without CUDA.
bool cuda_driver_present(void);
// `index` counts the visible GPUs.
bool cuda_backend_open(Backend **, int index, Error *);
