// `train_gpt export` writes a model as a folder that transformers loads.
#include "src/commands/commands.h"
#include "src/setup/model_source.h"
#include "src/storage/huggingface.h"

static bool export_model(const ModelSource *m, const Settings *s, Error *error) {
    if (!model_source_check_unquantized(m, error) || !hf_check_exportable(&m->config, s->model, error))
        return false;
    if (!saved_model_claim(s->out, &m->file, s->overwrite, error)) return false;
    if (!hf_write(s->out, &m->file, &m->config, &m->vocabulary, error)) return false;
    fprintf(stderr, "out     %s%s\n", s->out,
            m->vocabulary.kind == TOKENIZER_NONE ? ", without a tokenizer" : "");
    return true;
}

bool command_export(Settings *s, Error *error) {
    if (!*s->out) return BAD_INPUT(error, "export needs --out, the folder to write");
    ModelSource model;
    const bool done = model_source_open(&model, s, error) && export_model(&model, s, error);
    model_source_close(&model);
    return done;
}
