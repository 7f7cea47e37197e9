#include "src/settings/presets.h"

#include "src/storage/saved_model.h"

// GPT-2's paper gives no learning rates, so these are GPT-3's for like sizes (arXiv 2005.14165).
static const char *const SHAPES[] = {
    [PRESET_GPT2] = "{\"layers\": 12, \"heads\": 12, \"width\": 768, \"lr\": 6e-4}",
    [PRESET_GPT2_MEDIUM] = "{\"layers\": 24, \"heads\": 16, \"width\": 1024, \"lr\": 3e-4}",
    [PRESET_GPT2_LARGE] = "{\"layers\": 36, \"heads\": 20, \"width\": 1280, \"lr\": 2.5e-4}",
    [PRESET_GPT2_XL] = "{\"layers\": 48, \"heads\": 25, \"width\": 1600, \"lr\": 2e-4}",
};

static const char FROM_SCRATCH[] = "{\"context\": 1024, \"vocab_size\": 50257, \"head\": \"tied\", \"gelu\": "
                                   "\"tanh\", \"weight_init\": \"gpt2\", "
                                   "\"batch\": 4, \"weight_decay\": 0.1, \"decay\": \"matrices\", "
                                   "\"grad_clip\": 1, \"schedule\": \"cosine\"}";

// The character model's rate would wreck a trained one, and its batch would not fit a laptop.
static const char FINE_TUNING[] = "{\"lr\": 5e-5, \"batch\": 4, \"decay\": \"matrices\"}";

enum { STEPS_PER_WARM_UP_STEP = 20, LONGEST_WARM_UP = 700 };

bool presets_apply(Settings *s, Error *error) {
    const char *start = settings_model_path(s);
    if (s->preset == PRESET_NONE) {
        const bool takes_batches = s->command & (RUNS | COMMAND_AUDIT);
        if (takes_batches && *start && saved_model_is_gpt2(start)) settings_fill(s, FINE_TUNING);
        return true;
    }
    if (*start)
        return BAD_INPUT(error, "--preset trains from scratch, and --init brings its own shape; give one");
    settings_fill(s, SHAPES[s->preset]);
    settings_fill(s, FROM_SCRATCH);
    int64_t *warmup = &s->train.optimizer.warmup;
    if (!settings_given(s, warmup))
        *warmup = min_i64(LONGEST_WARM_UP, ceil_div(s->train.steps, STEPS_PER_WARM_UP_STEP));
    return true;
}
