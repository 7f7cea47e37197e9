// `train_gpt sample` streams a prompt and its continuation.
#include <stdlib.h>
#include <unistd.h>

#include "src/base/clock.h"
#include "src/commands/commands.h"
#include "src/infer/sampler.h"
#include "src/setup/open_inputs.h"

static bool read_prompt(Tokens *prompt, Vocabulary *vocabulary, Settings *s, Error *error) {
    if (*s->prompt && *s->prompt_file) return BAD_INPUT(error, "give --prompt or --prompt-file, not both");
    if (vocabulary->kind == TOKENIZER_NONE)
        return BAD_INPUT(error,
                         "%s has no tokenizer; name the model whose tokens it learned with --tokenizer-from",
                         s->model);
    if (!*s->prompt_file)
        return tokenize(prompt, vocabulary, (Bytes){s->prompt, strlen(s->prompt)}, "--prompt", error);
    Bytes file;
    const bool read = file_read(&file, s->prompt_file, 1000000, "1 MB", error) &&
                      tokenize(prompt, vocabulary, file, s->prompt_file, error);
    free(file.data);
    return read;
}

// An empty prompt starts after the end of a text, or of a line.
static uint16_t first_token(const Vocabulary *v) {
    if (vocabulary_end_of_text(v) >= 0) return (uint16_t)vocabulary_end_of_text(v);
    if (v->kind != TOKENIZER_CHAR) return v->bpe ? v->bpe->of_byte['\n'] : '\n';
    for (int64_t id = 0; id < v->size; id++)
        if (v->code_points[id] == '\n') return (uint16_t)id;
    return 0;
}

// The speed leaves out the first token, which waits for the prompt.
static bool stream_tokens(FILE *to, cJSON *report, Sampler *sampler, const Vocabulary *vocabulary,
                          Tokens prompt, const Settings *s, Error *error) {
    const uint16_t first = first_token(vocabulary);
    sampler_start(sampler, prompt.count ? prompt.ids : &first, max_i64(1, prompt.count));
    TextStream stream = {.stream = to};
    for (int64_t i = 0; i < prompt.count; i++) token_write(&stream, vocabulary, prompt.ids[i]);
    cJSON *ids = cJSON_AddArrayToObject(report, "ids");
    double started = 0;
    for (int64_t i = 0; i < s->tokens; i++) {
        int32_t token;
        if (fflush(to) != 0) return write_failed("standard output", error);
        if (!sampler_next(&token, sampler, error)) return false;
        if (i == 0) started = seconds_now();
        token_write(&stream, vocabulary, token);
        if (s->json) cJSON_AddItemToArray(ids, cJSON_CreateNumber(token));
    }
    text_stream_end(&stream);
    cJSON_AddNumberToObject(report, "tokens_per_s",
                            s->tokens > 1 ? (double)(s->tokens - 1) / (seconds_now() - started) : NAN);
    return true;
}

static bool write_sample(Sampler *sampler, const Vocabulary *vocabulary, Tokens prompt, const Settings *s,
                         Error *error) {
    const bool as_json = s->json;
    Bytes text = {0};
    FILE *to = as_json ? open_memstream(&text.data, &text.size) : stdout;
    if (!to) return write_failed("the sample", error);
    cJSON *report = cJSON_CreateObject();
    const bool done = stream_tokens(to, report, sampler, vocabulary, prompt, s, error);
    if (as_json) fclose(to);
    if (!as_json && isatty(STDOUT_FILENO)) putchar('\n');
    cJSON_AddStringToObject(report, "text", as_json ? text.data : "");
    free(text.data);
    print_json_if(done && as_json, report);
    return done;
}

static bool check_json_fits(const Settings *s, Error *error) {
    enum { BYTES_PER_TOKEN = 160 }; // Its id is a node of cJSON, and its text is held three times.
    const MemoryNeed need = {s->tokens * BYTES_PER_TOKEN, "lower --tokens, or leave --json out"};
    return !s->json || memory_check(NULL, "the sample", (MemoryNeed){0}, need, error);
}

bool command_sample(Settings *s, Error *error) {
    const Recipe *recipe;
    if (!resolve_for_inference(&recipe, s, error)) return false;
    settings_warn_of_idle(s, NULL);
    Inputs inputs;
    Tokens prompt = {0};
    Sampler sampler = {0};
    const bool done =
        inputs_open_model(&inputs, s, error) && read_prompt(&prompt, &inputs.model.vocabulary, s, error) &&
        sampler_open(&sampler, &inputs, &s->inference, recipe, max_i64(1, prompt.count) + s->tokens, error) &&
        check_json_fits(s, error) && write_sample(&sampler, &inputs.model.vocabulary, prompt, s, error);
    sampler_close(&sampler);
    free(prompt.ids);
    inputs_close(&inputs);
    return done;
}
