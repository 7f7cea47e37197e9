#include "src/settings/presets.h"

#include "src/storage/saved_model.h"

// The papers give no learning rates or much larger batches, so these are GPT-3's for like sizes (arXiv
// 2005.14165).
// clang-format off
#define JSON(...) "{" #__VA_ARGS__ "}"
#define GPT2(...) JSON(__VA_ARGS__, "vocab_size": 50257, "gelu": "tanh")
static const char *const SHAPES[] = {
    [PRESET_GPT2] = GPT2("layers": 12, "heads": 12, "width": 768, "lr": 6e-4),
    [PRESET_GPT2_MEDIUM] = GPT2("layers": 24, "heads": 16, "width": 1024, "lr": 3e-4),
    [PRESET_GPT2_LARGE] = GPT2("layers": 36, "heads": 20, "width": 1280, "lr": 2.5e-4),
    [PRESET_GPT2_XL] = GPT2("layers": 48, "heads": 25, "width": 1600, "lr": 2e-4),
    [PRESET_SMOLLM2_135M] = JSON("arch": "llama", "layers": 30, "heads": 9, "kv_heads": 3, "width": 576, "mlp_width": 1536,
                                 "vocab_size": 49152, "rope_theta": 100000, "lr": 6e-4),
    [PRESET_LLAMA32_1B] = JSON("arch": "llama", "layers": 16, "heads": 32, "kv_heads": 8, "width": 2048, "mlp_width": 8192,
                               "vocab_size": 128256, "rope_theta": 500000, "rope_scaling": "llama3", "rope_factor": 32, "lr": 2e-4),
    [PRESET_QWEN25_15B] = JSON("arch": "qwen2", "layers": 28, "heads": 12, "kv_heads": 2, "width": 1536, "mlp_width": 8960,
                               "vocab_size": 151936, "rope_theta": 1000000, "norm_eps": 1e-6, "lr": 2e-4),
};

static const char FROM_SCRATCH[] = JSON("context": 1024, "head": "tied", "weight_init": "gpt2", "batch": 4,
                                        "weight_decay": 0.1, "decay": "matrices", "grad_clip": 1, "schedule": "cosine");
// clang-format on

// The character model's rate would wreck a trained one, and its batch would not fit a laptop.
static const char FINE_TUNING[] = "{\"lr\": 5e-5, \"batch\": 4, \"decay\": \"matrices\"}";

enum { STEPS_PER_WARM_UP_STEP = 20, LONGEST_WARM_UP = 700 };

bool presets_apply(Settings *s, Error *error) {
    const char *start = settings_model_path(s);
    if (s->preset == PRESET_NONE) {
        const bool takes_batches = s->command & (RUNS | COMMAND_AUDIT);
        if (takes_batches && *start && saved_model_is_pretrained(start)) settings_fill(s, FINE_TUNING);
        if (!*start && config_is_llama(&s->config)) settings_fill(s, "{\"head\": \"no_bias\"}");
        return true;
    }
    if (*start)
        return BAD_INPUT(error, "--preset trains from scratch, and --init brings its own shape; give one");
    settings_fill(s, SHAPES[s->preset]);
    settings_fill(s, FROM_SCRATCH);
    int64_t *warmup = &s->train.optimizer.schedule.warmup;
    if (!settings_given(s, warmup))
        *warmup = min_i64(LONGEST_WARM_UP, ceil_div(s->train.steps, STEPS_PER_WARM_UP_STEP));
    return true;
}
