#include "src/settings/table.h"

#include <assert.h>

#include "kernels/numerics/loss_scaler.h"
#include "kernels/numerics/scaling.h"

#define ROW(member, kind_, value_, fallback_)                                                                \
    .key = #member, .offset = offsetof(Settings, member), .kind = (kind_), .value = (value_),                \
    .fallback = (fallback_)
#define INTEGER(member, fallback, low, high)                                                                 \
    ROW(member, KIND_INTEGER, "N", fallback), .min = (low), .max = (high)
#define NUMBER(member, fallback, low, high)                                                                  \
    ROW(member, KIND_NUMBER, "X", fallback), .min = (low), .max = (high)
#define BOOLEAN(member, fallback) ROW(member, KIND_BOOLEAN, "", fallback)
#define CHOICE(member, choices, fallback) ROW(member, KIND_CHOICE, choices, fallback)
#define TEXT(member, value, fallback) ROW(member, KIND_TEXT, value, fallback)
#define LIST(member, value, fallback) ROW(member, KIND_LIST, value, fallback)

#define MANY 999999999999999.0 // every whole number up to it survives JSON's 15 digits
#define HUGE_FLOAT 1e38
#define RUNS (COMMAND_TRAIN | COMMAND_COMPARE)
#define PREDICTIONS (COMMAND_EVAL | COMMAND_SAMPLE)

// clang-format off
const Setting SETTINGS[] = {
    {TEXT(model, "DIR", "[required]"), .heading = "Input",
     .commands = COMMAND_AUDIT | PREDICTIONS | COMMAND_TOKENIZE | COMMAND_EXPORT,
     .also = COMMAND_QUANTIZE, .help = "a run's folder, a Hugging Face GPT-2 folder, or a weights file"},

    {TEXT(data, "FILE", "data/tinyshakespeare.txt"), .heading = "Data", .traits = AUDITED,
     .commands = RUNS, .also = COMMAND_QUANTIZE | COMMAND_EVAL | COMMAND_TOKENIZE, .help = "the text, or shards: A,B or 'train_*.bin'"},
    {CHOICE(data_format, "text|llmc|uint16", "text"), .traits = AUDITED | FIXED,
     .commands = RUNS, .also = COMMAND_QUANTIZE | COMMAND_EVAL, .help = "or token ids: llm.c's shards, or nanoGPT's bare ones"},
    {CHOICE(tokenizer, "char|bytes|bpe|none", "char"), .traits = FIXED,
     .commands = RUNS, .help = "the UTF-8 text's characters, or the file's bytes; a model brings its own"},
    {TEXT(tokenizer_from, "DIR", "[no model]"), .traits = OPTIONAL,
     .commands = RUNS, .also = COMMAND_QUANTIZE | PREDICTIONS | COMMAND_EXPORT, .help = "take that model's tokenizer, such as GPT-2's BPE"},
    {CHOICE(data_order, "random|sequential", "random"), .traits = AUDITED | FIXED,
     .commands = RUNS, .help = "where the rows of a batch start"},
    {NUMBER(val_fraction, "0.1", 0, 1), .traits = AUDITED | FIXED | BELOW_MAX | NEEDS_TAIL,
     .commands = RUNS, .also = COMMAND_QUANTIZE, .help = "share of the text, at its end, that is held out"},
    {TEXT(val_data, "FILE", "[that share]"), .traits = AUDITED | OPTIONAL,
     .commands = RUNS, .also = COMMAND_QUANTIZE, .help = "validate on this instead, in the same format"},
    {INTEGER(eval_windows, "256", 1, 1 << 20),
     .commands = RUNS, .also = COMMAND_QUANTIZE, .help = "the most held-out windows that a validation reads"},
    {INTEGER(eval_every, "100", 0, MANY),
     .commands = RUNS, .help = "evaluate on every Nth step and the last; 0 for never"},

    {CHOICE(preset, "gpt2|gpt2-medium|gpt2-large|gpt2-xl", "[none]"), .heading = "Model", .traits = FIXED,
     .help = "that shape, with GPT-2's first weights, decay and schedule"},
    {INTEGER(layers, "4", 1, 1 << 14), .traits = FIXED,
     .help = "transformer blocks"},
    {INTEGER(heads, "4", 1, 1 << 20), .traits = FIXED,
     .help = "attention heads; must divide the width"},
    {INTEGER(width, "128", 1, 1 << 20), .traits = FIXED,
     .help = "size of the residual stream"},
    {INTEGER(context, "64", 1, 1 << 24), .traits = AUDITED | FIXED, .also = COMMAND_QUANTIZE | PREDICTIONS,
     .help = "tokens in a sequence; with a saved model, its own or fewer"},
    {INTEGER(vocab_size, "[the tokenizer's]", 1, 1 << 24), .traits = FIXED,
     .help = "a larger vocabulary, for benchmarks of real shapes"},
    {CHOICE(head, "own|no_bias|tied", "own"), .traits = FIXED,
     .help = "a matrix with a bias or without, or the token embeddings"},
    {CHOICE(gelu, "erf|tanh", "erf"), .traits = FIXED,
     .help = "exact, or GPT-2's approximation"},
    {BOOLEAN(qk_norm, "off"), .traits = FIXED,
     .help = "RMS-normalize each head's queries and keys"},
    {BOOLEAN(attn_scale, "on"), .traits = FIXED,
     .help = "divide attention scores by sqrt(head size)"},
    {NUMBER(embed_gain, "1", 0, HUGE_FLOAT), .traits = FIXED | ABOVE_MIN,
     .help = "multiply the sum of the embeddings"},
    {NUMBER(qk_init_gain, "1", 0, HUGE_FLOAT), .traits = FIXED | ABOVE_MIN,
     .commands = RUNS, .help = "multiply the first weights of queries and keys"},
    {CHOICE(weight_init, "pytorch|gpt2", "pytorch"), .traits = FIXED,
     .help = "how random weights are drawn"},
    {TEXT(init, "PATH", "[random weights]"), .traits = OPTIONAL,
     .commands = RUNS, .help = "start from a run's folder, a Hugging Face GPT-2 folder or a file"},

    {INTEGER(steps, "600", 1, MANY), .heading = "Training",
     .commands = RUNS, .help = "optimizer steps, skipped ones included"},
    {INTEGER(batch, "32", 1, 1 << 24), .traits = AUDITED | FIXED,
     .help = "sequences per optimizer step"},
    {INTEGER(grad_accum, "1", 1, 1 << 24), .traits = AUDITED,
     .help = "split the batch into N parts, to save memory"},
    {BOOLEAN(recompute, "off"), .traits = AUDITED,
     .help = "repeat each layer in the backward pass, to save memory"},
    {INTEGER(logit_rows, "[2^26 logits]", 0, MANY), .traits = AUDITED, .also = COMMAND_EVAL,
     .help = "the most tokens whose logits are held at once"},
    {NUMBER(lr, "3e-3", 0, HUGE_FLOAT),
     .help = "AdamW's learning rate"},
    {NUMBER(adam_eps, "1e-8", 1e-37, HUGE_FLOAT),
     .help = "AdamW's epsilon"},
    {NUMBER(weight_decay, "0.01", 0, HUGE_FLOAT),
     .help = "AdamW's decay"},
    {CHOICE(decay, "all|matrices", "all"),
     .help = "the parameters that decay"},
    {INTEGER(warmup, "0", 0, MANY),
     .help = "updates over which the learning rate rises"},
    {CHOICE(schedule, "constant|cosine", "constant"),
     .help = "the learning rate after the warm-up"},
    {INTEGER(decay_steps, "[--steps]", 1, MANY), .traits = NEEDS_COSINE,
     .help = "the update at which the cosine ends"},
    {NUMBER(min_lr, "[lr / 10]", 0, HUGE_FLOAT), .traits = NEEDS_COSINE,
     .help = "the learning rate at which it ends"},
    {NUMBER(grad_clip, "0", 0, HUGE_FLOAT),
     .help = "largest norm of the unscaled gradient; 0 for off"},
    {INTEGER(seed, "0", 0, MANY), .traits = AUDITED | FIXED, .also = COMMAND_SAMPLE,
     .help = "of all that is random"},

    {TEXT(recipe, "NAME", "bf16"), .traits = AUDITED | FIXED | PER_RUN, .heading = "Precision",
     .also = PREDICTIONS, .help = "one of the recipes below, or a .json file"},
    {NUMBER(loss_shrink, "1", 1e-38, HUGE_FLOAT), .traits = AUDITED | FIXED | PER_RUN,
     .help = "multiply the loss, to get a large model's tiny gradients"},
    {NUMBER(loss_scale, "65536", LOSS_SCALE_MIN, LOSS_SCALE_MAX), .traits = AUDITED | FIXED | NEEDS_LOSS_SCALE,
     .help = "the loss scale, or the scaler's first one"},
    {INTEGER(growth_interval, "2000", 1, MANY), .traits = NEEDS_SCALER,
     .help = "clean steps before the scale grows"},
    {NUMBER(growth_factor, "2", 1, HUGE_FLOAT), .traits = NEEDS_SCALER | ABOVE_MIN,
     .help = "on the scale when it grows"},
    {NUMBER(backoff_factor, "0.5", 0, 1), .traits = NEEDS_SCALER | ABOVE_MIN | BELOW_MAX,
     .help = "on the scale after an overflow"},
    {INTEGER(amax_history, "1024", 1, AMAX_HISTORY), .traits = FIXED | NEEDS_HISTORY,
     .help = "steps whose amaxes a delayed scale remembers"},
    {INTEGER(amax_margin, "0", 0, 16), .traits = AUDITED | FIXED | NEEDS_HISTORY,
     .help = "binades that a delayed scale leaves free"},
    {CHOICE(scale_rounding, "up|floor", "up"), .traits = AUDITED | FIXED | NEEDS_BLOCKS,
     .also = PREDICTIONS,
     .help = "of a block's power of two; floor is the OCP standard's, and clips"},
    {INTEGER(max_skips, "50", 1, MANY),
     .commands = RUNS, .help = "skipped steps in a row that end the run"},
    {LIST(inject, "KIND@STEP[,...]", "[none]"), .traits = OPTIONAL,
     .commands = RUNS, .help = "overflow@STEP[/RANK], spike@STEP or range@STEP"},
    {INTEGER(count_every, "[CPU 1, GPU 100]", 1, MANY),
     .help = "count the casts' underflow on steps 1-10, every Nth, and after a bad one"},

    {BOOLEAN(alarms, "on"), .commands = RUNS, .heading = "Diagnosis",
     .help = "say why the run is failing, and what fixes it"},
    {BOOLEAN(stop_on_alarm, "off"), .commands = RUNS, .traits = NEEDS_ALARMS,
     .help = "end the run at a new alarm, with status 3"},
    {INTEGER(trace_every, "0", 0, MANY), .commands = RUNS,
     .help = "write tensors.jsonl on step 1 and every Nth; 0 for never"},

    {INTEGER(checkpoint_every, "200", 0, MANY), .commands = RUNS, .heading = "Faults",
     .help = "save on every Nth step and the last; 0 only when interrupted"},
    {INTEGER(checkpoint_keep, "3", 1, MANY), .commands = RUNS,
     .help = "checkpoints that are kept"},
    {TEXT(resume, "DIR", "[no]"), .commands = COMMAND_TRAIN, .traits = UNRECORDED,
     .help = "go on in that folder, with its saved settings"},
    {BOOLEAN(rewind_on_spike, "off"), .commands = RUNS,
     .help = "after a jump of the loss, go back to a checkpoint"},
    {NUMBER(spike_factor, "1.5", 1, HUGE_FLOAT), .commands = RUNS, .traits = NEEDS_SPIKES,
     .help = "a jump is a loss above X times the usual one, plus 0.25"},
    {INTEGER(max_rewinds, "3", 0, MANY), .commands = RUNS, .traits = NEEDS_REWINDS,
     .help = "a jump after that many ends the run"},
    {NUMBER(rewind_lr_factor, "1", 0, 1), .commands = RUNS, .traits = NEEDS_REWINDS | ABOVE_MIN,
     .help = "on the learning rate at each rewind"},

    {CHOICE(reduce_format, "fp32|bf16", "fp32"), .heading = "Ranks",
     .help = "of the gradients on the wire; they are summed in fp32"},
    {INTEGER(zero_stage, "0", 0, 1),
     .help = "1 gives each rank a shard of the master weights and moments"},
    {CHOICE(gather_format, "fp32|bf16|e4m3", "fp32"), .traits = NEEDS_SHARDS,
     .help = "of the new weights on the wire"},

    {CHOICE(device, "auto|cpu|cuda", "auto"), .heading = "Machine", .traits = AUDITED, .also = COMMAND_QUANTIZE | PREDICTIONS,
     .help = "where to compute"},
    {INTEGER(threads, "[its share of the cores]", 1, 1024), .traits = AUDITED | CPU_ONLY, .also = COMMAND_QUANTIZE | PREDICTIONS,
     .help = "CPU threads; the results do not depend on it"},
    {CHOICE(isa, "auto|avx512|avx2|neon|portable", "auto"), .traits = AUDITED | CPU_ONLY, .also = COMMAND_QUANTIZE | PREDICTIONS,
     .help = "the CPU's instruction set"},

    {TEXT(out, "DIR", "[a new folder under out/]"), .traits = UNRECORDED, .heading = "Output",
     .commands = RUNS, .also = COMMAND_QUANTIZE | COMMAND_TOKENIZE | COMMAND_EXPORT, .help = "where the results go"},
    {BOOLEAN(overwrite, "off"), .traits = AUDITED | UNRECORDED,
     .commands = RUNS, .also = COMMAND_QUANTIZE | COMMAND_TOKENIZE | COMMAND_EXPORT, .help = "replace the results that are already there"},
    {BOOLEAN(json, "off"), .traits = AUDITED | UNRECORDED, .also = COMMAND_QUANTIZE | PREDICTIONS | COMMAND_TOKENIZE,
     .help = "print JSON"},
    {CHOICE(shard_format, "llmc|uint16", "llmc"), .commands = COMMAND_TOKENIZE,
     .help = "of the file that --out names"},

    {LIST(recipes, "A,B", "fp32,fp16,fp16_scaler,bf16,fp8"), .heading = "Comparison", .traits = AUDITED,
     .commands = COMMAND_COMPARE | COMMAND_BENCH,
     .help = "with --recipe NAME instead, fp32 and that one"},
    {LIST(shrinks, "X,Y", "1,1e-3"), .commands = COMMAND_COMPARE,
     .help = "with --loss-shrink X instead, only that one"},
    {INTEGER(seeds, "1", 1, 1000), .commands = COMMAND_COMPARE,
     .help = "seeds, counting up from --seed"},

    {NUMBER(seconds, "2", 0, 3600), .commands = COMMAND_BENCH, .heading = "Benchmark",
     .help = "the least time that each measurement takes"},
    {INTEGER(matmul_size, "[by the speed, up to 8192]", 16, 1 << 15), .commands = COMMAND_BENCH,
     .help = "of the square matrices"},
    {NUMBER(peak_tflops, "[the measured matmul]", 0, HUGE_FLOAT), .traits = ABOVE_MIN,
     .commands = COMMAND_BENCH, .help = "the rate that counts as 100% utilization"},

    {INTEGER(batches, "4", 1, 64), .commands = COMMAND_AUDIT, .heading = "Audit",
     .help = "batches that the gradients are measured on"},
    {BOOLEAN(rank_sites, "on"), .commands = COMMAND_AUDIT,
     .help = "measure the error of each site alone, at one pass a site"},
    {TEXT(suggest, "FILE.json", "[none]"), .commands = COMMAND_AUDIT,
     .help = "write the recipe with the most work in --format, within --budget"},
    {CHOICE(format, "e4m3|e2m1", "e4m3"), .commands = COMMAND_AUDIT, .traits = NEEDS_SUGGESTION,
     .help = "of the suggested recipe's matmuls"},
    {NUMBER(budget, "0.1", 0, 10), .commands = COMMAND_AUDIT, .traits = NEEDS_SUGGESTION | ABOVE_MIN,
     .help = "the relative error that its whole gradient may have"},

    {TEXT(prompt, "TEXT", "[none]"), .commands = COMMAND_SAMPLE, .traits = OPTIONAL, .heading = "Inference",
     .help = "the text to continue"},
    {TEXT(prompt_file, "FILE", "[none]"), .commands = COMMAND_SAMPLE,
     .help = "the same from a file, of up to 1 MB"},
    {INTEGER(tokens, "200", 0, MANY), .commands = COMMAND_SAMPLE,
     .help = "how many to add"},
    {NUMBER(temperature, "1", 0, HUGE_FLOAT), .commands = COMMAND_SAMPLE,
     .help = "divides the logits; 0 always takes the likeliest"},
    {INTEGER(top_k, "0", 0, MANY), .commands = COMMAND_SAMPLE,
     .help = "choose among the N likeliest; 0 for all"},
    {CHOICE(kv_cache, "fp16|int8|e4m3", "[as the recipe has them]"), .commands = PREDICTIONS,
     .help = "how the keys and values of earlier tokens are kept"},

    {CHOICE(weights, "int8|int4|e2m1|e4m3", "int8"), .commands = COMMAND_QUANTIZE, .heading = "Quantization",
     .help = "the format of the blocks' matrices"},
    {INTEGER(group, "[128 for 4 bits, else 0]", 0, 1 << 24), .commands = COMMAND_QUANTIZE,
     .help = "inputs that share a scale; 0 for a whole output channel"},
    {BOOLEAN(zero_point, "off"), .commands = COMMAND_QUANTIZE,
     .help = "integers span each group's own range, not a symmetric one"},
    {CHOICE(method, "rtn|gptq|awq", "rtn"), .commands = COMMAND_QUANTIZE,
     .help = "round to nearest, or calibrate on --data"},
    {CHOICE(activations, "fp32|int8", "fp32"), .commands = COMMAND_QUANTIZE,
     .help = "of the blocks' matmuls; int8 has a scale per token"},
    {CHOICE(embedding, "int8|int4|e2m1|e4m3|fp32", "int8"), .commands = COMMAND_QUANTIZE,
     .help = "the format of the token embeddings and the head"},
    {INTEGER(calibration_tokens, "16384", 1, 1 << 20), .commands = COMMAND_QUANTIZE,
     .help = "in windows that are evenly spaced over --data"},
    {NUMBER(damping, "0.01", 0, 1e6), .commands = COMMAND_QUANTIZE,
     .help = "GPTQ adds that share of the Hessian's mean diagonal"},
    {BOOLEAN(act_order, "on"), .commands = COMMAND_QUANTIZE,
     .help = "GPTQ rounds the largest inputs' weights first"},
    {BOOLEAN(compare, "off"), .commands = COMMAND_QUANTIZE,
     .help = "print a table of formats and methods; --out keeps their folders"},
};
// clang-format on
const int SETTING_COUNT = sizeof SETTINGS / sizeof *SETTINGS;
static_assert(sizeof SETTINGS / sizeof *SETTINGS <= MAX_SETTINGS, "Settings.sources is too short");

Flag setting_flag(const Setting *setting) {
    Flag flag;
    snprintf(flag.text, sizeof flag.text, "--%s", setting->key);
    for (char *c = flag.text; *c; c++)
        if (*c == '_') *c = '-';
    return flag;
}

const Setting *setting_of(const Settings *settings, const void *member) {
    const Setting *row = SETTINGS;
    while (row < SETTINGS + SETTING_COUNT - 1 && (const char *)settings + row->offset != member) row++;
    assert((const char *)settings + row->offset == member);
    return row;
}

const char *command_name(Command command) {
    static const char *const NAMES[] = {"train",  "compare",  "bench",  "audit",   "eval",
                                        "sample", "tokenize", "export", "quantize"};
    return NAMES[__builtin_ctz(command)];
}
