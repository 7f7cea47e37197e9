#include "src/data/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <string.h>
#include <utf8proc.h>

#include "src/base/text.h"

#define GPT2_PATTERN "'(?:[stmd]|re|ve|ll)| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
// Unicode's White_Space is spelled out, because PCRE2's \s also takes U+180E.
#define SPACE "\\t-\\r\\x{85}\\p{Z}"

enum { MAX_STEPS = 16 };

// A step cuts each piece of the step before it at both ends of every match.
typedef struct {
    pcre2_code *pattern;
    pcre2_match_data *match;
} Step;

struct Splitter {
    int normal_form; // utf8proc's options, or 0
    Step steps[MAX_STEPS];
    int step_count;
    bool is_byte_level;
};

static const struct {
    const char *name;
    int options;
} NORMAL_FORMS[] = {{"NFC", UTF8PROC_COMPOSE},
                    {"NFD", UTF8PROC_DECOMPOSE},
                    {"NFKC", UTF8PROC_COMPOSE | UTF8PROC_COMPAT},
                    {"NFKD", UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT}};

// Several forms in a row equal the last one, with compatibility if any of them has it.
static bool add_normalizer(Splitter *s, const cJSON *normalizer, Error *error) {
    const char *type = json_text(normalizer, "type");
    for (size_t i = 0; i < sizeof NORMAL_FORMS / sizeof *NORMAL_FORMS; i++) {
        if (strcmp(type, NORMAL_FORMS[i].name) != 0) continue;
        s->normal_form = (s->normal_form & UTF8PROC_COMPAT) | NORMAL_FORMS[i].options | UTF8PROC_STABLE;
        return true;
    }
    if (strcmp(type, "Sequence") != 0) return BAD_INPUT(error, "the normalizer \"%.40s\"", type);
    const cJSON *part;
    cJSON_ArrayForEach (part, json_member(normalizer, "normalizers"))
        if (!add_normalizer(s, part, error)) return false;
    return true;
}

// The files' patterns are Oniguruma's. This tells whether PCRE2 would read what starts at `c` otherwise.
static bool dialects_differ(const char *c, bool in_class) {
    const bool is_category = *c == '\\' && tolower((unsigned char)c[1]) == 'p';
    if (is_category) return c[2] != '{' || strcspn(c + 2, "}") > 3;
    if (*c == '\\') return isalnum((unsigned char)c[1]) && !strchr(in_class ? "sdrntf" : "sSdDrntf", c[1]);
    if (in_class) return *c == '[' || strncmp(c, "&&", 2) == 0;
    if (*c == '{') return c[1] == ',' || strncmp(c + 1 + strspn(c + 1, "0123456789,"), "}+", 2) == 0;
    return strncmp(c, "(?m", 3) == 0;
}

// `to` has room for a class of spaces in place of each character.
static bool translate_pattern(char *to, const char *pattern, Error *error) {
    bool in_class = false;
    for (const char *c = pattern; *c; c++) {
        if (dialects_differ(c, in_class)) return BAD_INPUT(error, "a Split pattern with \"%.12s\"", c);
        if (*c == '\\' && (c[1] == 's' || c[1] == 'S')) {
            to = stpcpy(to, *++c == 'S' ? "[^" SPACE "]" : in_class ? SPACE : "[" SPACE "]");
            continue;
        }
        if (*c == '[' || *c == ']') in_class = *c == '[';
        if (*c == '\\' && c[1]) *to++ = *c++;
        *to++ = *c;
    }
    return true;
}

static bool add_step(Splitter *s, const char *pattern, uint32_t options, Error *error) {
    if (s->step_count == MAX_STEPS) return BAD_INPUT(error, "a pre_tokenizer of over %d steps", MAX_STEPS);
    int status;
    size_t offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | options, &status,
                                     &offset, NULL);
    if (!code) return BAD_INPUT(error, "a Split pattern that PCRE2 cannot compile");
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    s->steps[s->step_count++] = (Step){code, pcre2_match_data_create(1, NULL)};
    return true;
}

static bool add_regex(Splitter *s, const char *pattern, Error *error) {
    char *translated = allocate(strlen(pattern) + 1, sizeof SPACE);
    const bool added = translate_pattern(translated, pattern, error) &&
                       add_step(s, translated, PCRE2_UCP | PCRE2_MULTILINE, error);
    free(translated);
    return added;
}

static bool add_split(Splitter *s, const cJSON *split, Error *error) {
    const cJSON *pattern = json_member(split, "pattern");
    if (strcmp(json_text(split, "behavior"), "Isolated") != 0)
        return BAD_INPUT(error, "a Split with the behavior \"%.40s\"", json_text(split, "behavior"));
    if (json_member(pattern, "String"))
        return add_step(s, json_text(pattern, "String"), PCRE2_LITERAL, error);
    return add_regex(s, json_text(pattern, "Regex"), error);
}

static bool add_pre_tokenizer(Splitter *s, const cJSON *step, Error *error) {
    const char *type = json_text(step, "type");
    if (s->is_byte_level) return BAD_INPUT(error, "the pre_tokenizer \"%.40s\" after ByteLevel", type);
    if (strcmp(type, "Split") == 0) return add_split(s, step, error);
    if (strcmp(type, "Digits") == 0)
        return add_regex(s, cJSON_IsTrue(json_member(step, "individual_digits")) ? "\\p{N}" : "\\p{N}+",
                         error);
    if (strcmp(type, "ByteLevel") == 0) {
        if (cJSON_IsTrue(json_member(step, "add_prefix_space")))
            return BAD_INPUT(error, "a pre_tokenizer with add_prefix_space");
        s->is_byte_level = true;
        return cJSON_IsFalse(json_member(step, "use_regex")) || add_regex(s, GPT2_PATTERN, error);
    }
    if (strcmp(type, "Sequence") != 0) return BAD_INPUT(error, "the pre_tokenizer \"%.40s\"", type);
    const cJSON *part;
    cJSON_ArrayForEach (part, json_member(step, "pretokenizers"))
        if (!add_pre_tokenizer(s, part, error)) return false;
    return true;
}

bool splitter_open(Splitter **made, const cJSON *normalizer, const cJSON *pre_tokenizer, Error *error) {
    Splitter *s = *made = allocate(1, sizeof *s);
    if (cJSON_IsObject(normalizer) && !add_normalizer(s, normalizer, error)) return false;
    if (!pre_tokenizer) return add_regex(s, GPT2_PATTERN, error);
    if (cJSON_IsObject(pre_tokenizer) && !add_pre_tokenizer(s, pre_tokenizer, error)) return false;
    if (!s->is_byte_level) return BAD_INPUT(error, "no ByteLevel pre_tokenizer");
    return true;
}

void splitter_free(Splitter *s) {
    for (int i = 0; s && i < s->step_count; i++) {
        pcre2_match_data_free(s->steps[i].match);
        pcre2_code_free(s->steps[i].pattern);
    }
    free(s);
}

bool splitter_normalizes(const Splitter *s) { return s->normal_form != 0; }

// utf8proc holds four bytes a character, so it gets a chunk at a time. Nothing composes with the character
// before an ASCII one, which makes that a safe place to cut.
Bytes splitter_normalize(const Splitter *s, const char *text, size_t length) {
    enum { CHUNK = 1 << 16 };
    Bytes normal = {0};
    FILE *stream = open_memstream(&normal.data, &normal.size);
    for (size_t at = 0, end; stream && at < length; at = end) {
        end = length - at < CHUNK ? length : at + CHUNK;
        while (end < length && text[end] & 0x80) end++;
        uint8_t *chunk;
        const utf8proc_ssize_t size = utf8proc_map((const uint8_t *)text + at, (utf8proc_ssize_t)(end - at),
                                                   &chunk, (utf8proc_option_t)s->normal_form);
        if (size < 0 || fwrite(chunk, 1, (size_t)size, stream) != (size_t)size) exit_out_of_memory(length);
        free(chunk);
    }
    if (!stream || fclose(stream) != 0) exit_out_of_memory(length);
    return normal;
}

typedef struct {
    const Splitter *splitter;
    WordTaker take;
    void *context;
} Walk;

// Returns PCRE2's status, which is negative if it failed.
static int split(const Walk *w, int depth, const char *text, size_t length) {
    if (length == 0) return 0;
    if (depth == w->splitter->step_count) {
        w->take(w->context, text, length);
        return 0;
    }
    const Step step = w->splitter->steps[depth];
    size_t done = 0;
    for (size_t from = 0; from < length;) {
        int status =
            pcre2_match(step.pattern, (PCRE2_SPTR)text, length, from, PCRE2_NO_UTF_CHECK, step.match, NULL);
        if (status == PCRE2_ERROR_NOMATCH) break;
        if (status < 0) return status;
        const size_t *bounds = pcre2_get_ovector_pointer(step.match), start = bounds[0], end = bounds[1];
        status = split(w, depth + 1, text + done, start - done);
        if (status == 0) status = split(w, depth + 1, text + start, end - start);
        if (status < 0) return status;
        done = end;
        from = end + (start == end); // After an empty match, the search goes on at the next character.
        while (from < length && (text[from] & 0xC0) == 0x80) from++;
    }
    return split(w, depth + 1, text + done, length - done);
}

bool splitter_run(const Splitter *s, const char *text, size_t length, WordTaker take, void *context,
                  Error *error) {
    const int status = split(&(Walk){s, take, context}, 0, text, length);
    if (status == 0) return true;
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(status, cause, sizeof cause);
    return FAIL(error, STATUS_SYSTEM, "PCRE2 cannot split the text: %s", (const char *)cause);
}
