// `train_gpt export`: a model as a folder that transformers loads.
#include "src/commands/commands.h"
#include "src/storage/huggingface.h"
#include "src/storage/saved_model.h"

bool command_export(Settings *s, Error *error) {
    if (!*s->out) return BAD_INPUT(error, "export needs --out, the folder to write");
    snprintf(s->device, sizeof s->device, "cpu");
    Experiment e;
    const bool done = experiment_open_model(&e, s, error) && experiment_check_unquantized(&e, error) &&
                      (!hf_obstacle(&e.config) || BAD_INPUT(error, "%s is not of GPT-2's architecture: %s",
                                                            s->model, hf_obstacle(&e.config))) &&
                      saved_model_claim(s->out, &e.init, s->overwrite, error) &&
                      hf_write(s->out, &e.init, &e.config, &e.vocabulary, error);
    if (done)
        fprintf(stderr, "out     %s%s\n", s->out,
                e.vocabulary.kind == TOKENIZER_NONE ? ", without a tokenizer" : "");
    experiment_close(&e);
    return done;
}
