// Tells the user how the modelled chip sums this model's products.
#include "src/base/chip_names.h"
#include "src/model/model.h"

enum { MOST_LINES = 16 };

typedef struct {
    SumWords lines[MOST_LINES];
    int count;
} Said;

static void say_once(Said *said, const Model *m, Module module) {
    const Linear *l = model_linear(m, module);
    for (MatmulKind kind = 1; l && kind < (m->setup.forward_only ? MATMUL_GRAD_INPUT : ALL_MATMULS);
         kind *= 2) {
        const Matmul product = linear_product(&(Pass){.model = m}, l, kind, (Matmul){0});
        const SumWords words = describe_sum(&product);
        int known = 0;
        while (known < said->count && strcmp(said->lines[known].text, words.text) != 0) known++;
        if (known < said->count || known == MOST_LINES) continue;
        said->lines[said->count++] = words;
        fprintf(stderr, "sums    %s: %s\n", choice_name(CHIPS, m->options.chip), words.text);
    }
}

void model_announce_sums(const Model *m) {
    if (!m->options.chip) return;
    Said said = {0};
    for (int layer = 0; layer < m->config.layers; layer++)
        for (ModuleId id = FIRST_IN_LAYER; id <= LAST_IN_LAYER; id++) say_once(&said, m, (Module){id, layer});
    say_once(&said, m, top_module(MODULE_HEAD));
}
