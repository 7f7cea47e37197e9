#include "src/setup/data_source.h"

#include <strings.h>

#include "src/base/process.h"

static const char *const RECORDS[] = {".jsonl", ".ndjson", ".json", ".parquet", ".arrow", NULL};
static const char *const COMPRESSED[] = {".gz", ".zst", ".bz2", ".xz", NULL};

static bool has_suffix(const char *path, const char *const *suffixes) {
    const char *dot = strrchr(path, '.');
    for (; dot && *suffixes; suffixes++)
        if (strcasecmp(dot, *suffixes) == 0) return true;
    return false;
}

// The script is found from the program: in a checkout, in its build folder, or installed.
static Path prepare_script(void) {
    static const char *const PLACES[] = {"data/prepare.py", "../../data/prepare.py",
                                         "../share/amp.c/data/prepare.py"};
    const Path folder = path_parent(
                   path_absolute(path_exists("/proc/self/exe") ? "/proc/self/exe" : process_name()).text),
               nearby = path_join(".", PLACES[0]);
    for (size_t i = 0; i < sizeof PLACES / sizeof *PLACES; i++) {
        const Path script = path_absolute(path_join(folder.text, PLACES[i]).text);
        if (path_exists(script.text) && strcmp(script.text, path_absolute(nearby.text).text) != 0)
            return script;
    }
    return nearby;
}

// With no model, bytes are the nearest thing to the default characters.
static const char *tokenizer_source(const Settings *s) {
    if (*s->tokenizer_from) return s->tokenizer_from;
    return *settings_model_path(s) ? settings_model_path(s) : "bytes";
}

static bool refuse_with_command(const char *cause, const char *data, const Settings *s, Error *error) {
    const Path dotted = path_join(".", data); // A name that starts with a dash would be a flag.
    return BAD_INPUT(error, "%s: %s %s --tokenizer %s", cause, shell_word(prepare_script().text).text,
                     shell_word(*data == '-' ? dotted.text : data).text,
                     shell_word(tokenizer_source(s)).text);
}

bool refuse_other_tokenizer(const Vocabulary *v, const Settings *s, const char *action, const char *data,
                            Error *error) {
    Error cause;
    error_set(&cause, STATUS_BAD_INPUT,
              "cannot %s: the model's tokenizer has %s, which this program does not run; it can still train, "
              "evaluate and audit on token files, which this makes",
              action, v->reason);
    return refuse_with_command(cause.message, data, s, error);
}

// A resumed run has its --data-format, so it reads its file as it did.
static bool check_is_plain_text(const char *path, const Settings *s, Error *error) {
    const char *kind = path_is_folder(path)           ? "is a directory"
                       : has_suffix(path, RECORDS)    ? "holds records"
                       : has_suffix(path, COMPRESSED) ? "is compressed"
                                                      : NULL;
    // Text and bare ids can be any bytes, so whoever asks for those is believed. The other formats have a
    // header.
    const bool has_header = s->data.format == DATA_LLMC || s->data.format == DATA_NPY;
    if (!kind || (has_header ? path_is_folder(path) : settings_given(s, &s->data.format))) return true;
    Error cause;
    error_set(&cause, STATUS_BAD_INPUT, "%s %s, not %s%s; make token files of it with", path, kind,
              has_header ? "token ids" : "plain text",
              path_is_folder(path) || has_header ? "" : " (--data-format text would take it as it is)");
    return refuse_with_command(cause.message, path, s, error);
}

bool check_text_is_readable(const Vocabulary *v, const Settings *s, Error *error) {
    if (!check_is_plain_text(s->data.path, s, error) || !check_is_plain_text(s->data.val_path, s, error))
        return false;
    return v->kind != TOKENIZER_OTHER || refuse_other_tokenizer(v, s, "read text", s->data.path, error);
}

bool data_source_open(Dataset *data, Vocabulary *v, const Settings *s, Error *error) {
    DataOptions options = s->data;
    options.is_resumed = *s->resume;
    if (options.format != DATA_TEXT && !options.is_resumed && !check_is_plain_text(s->data.path, s, error))
        return false;
    return (options.format != DATA_TEXT || check_text_is_readable(v, s, error)) &&
           dataset_open(data, v, &options, s->config.context, s->config.vocab, error);
}
