// `train_gpt export` writes a model as a folder that transformers loads.
#include "src/commands/commands.h"
#include "src/setup/model_source.h"
#include "src/storage/huggingface.h"
#include "src/storage/model_folder.h"

static bool export_model(const ModelSource *m, const Settings *s, Error *error) {
    if (!model_source_check_unquantized(m, error) || !hf_check_exportable(&m->config, s->model, error))
        return false;
    ModelFolder folder;
    const bool written = model_folder_claim(&folder, s->out, &m->file, s->overwrite, error) &&
                         hf_write(folder.staged.text, m, s->dtype, error) &&
                         model_folder_commit(&folder, error);
    model_folder_close(&folder);
    if (!written) return false;
    if (!hf_keeps_tokenizer(s->out, m))
        fprintf(stderr,
                "warning AutoTokenizer gives a %s folder its own rules, which are not this model's; "
                "load it with PreTrainedTokenizerFast, or from the folder that it came from\n",
                choice_name(ARCHS, m->config.arch));
    fprintf(stderr, "out     %s%s\n", s->out,
            m->vocabulary.kind == TOKENIZER_NONE && !source_files_have_tokenizer(m->source_files)
                ? ", without a tokenizer"
                : "");
    return true;
}

bool command_export(Settings *s, Error *error) {
    if (!*s->out) return BAD_INPUT(error, "export needs --out, the folder to write");
    ModelSource model;
    const bool done = model_source_open(&model, s, error) && export_model(&model, s, error);
    model_source_close(&model);
    return done;
}
