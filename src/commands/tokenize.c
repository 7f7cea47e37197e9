// `train_gpt tokenize`: a text's token ids, printed or as a shard.
#include <inttypes.h>
#include <stdlib.h>

#include "src/commands/commands.h"
#include "src/storage/saved_model.h"

static bool check_out(const Settings *s, Error *error) {
    if (!*s->out)
        return (!s->overwrite && !settings_given(s, s->shard_format)) ||
               BAD_INPUT(error, "--overwrite and --shard-format need --out");
    if (path_is_folder(s->out) || strcmp(path_absolute(s->out).text, path_absolute(s->data).text) == 0)
        return BAD_INPUT(error, "--out %s is a folder, or the text itself; name the shard's file", s->out);
    return !path_exists(s->out) || s->overwrite ||
           BAD_INPUT(error, "%s exists; choose another --out, or pass --overwrite", s->out);
}

// A tree of cJSON would take 40 times the memory of the ids.
static void print_ids(Tokens tokens, bool as_json) {
    if (as_json) putchar('[');
    for (int64_t i = 0; i < tokens.count; i++)
        printf(i == 0 ? "%d" : as_json ? ", %d" : " %d", tokens.ids[i]);
    puts(as_json ? "]" : "");
}

bool command_tokenize(Settings *s, Error *error) {
    Vocabulary vocabulary = {0};
    Tokens tokens = {0};
    bool done = check_out(s, error) && saved_tokenizer_read(&vocabulary, s->model, error) &&
                dataset_read_text(&tokens, &vocabulary, s, s->data, NULL, error);
    if (done && *s->out) {
        done = make_folders(path_parent(s->out).text, error) &&
               token_file_write(s->out, tokens, strcmp(s->shard_format, "llmc") == 0, error);
        if (done)
            fprintf(stderr, "%s: %" PRId64 " tokens, for --data-format %s\n", s->out, tokens.count,
                    s->shard_format);
    }
    if (done && (s->json || !*s->out)) print_ids(tokens, s->json);
    free(tokens.ids);
    vocabulary_free(&vocabulary);
    return done;
}
