#include "src/tokenizer.h"

#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define WAY_OUT "save it as UTF-8, or use --tokenizer bytes"

// Characters are numbered as they first appear, and renumbered once all are known.
typedef struct {
    Tokens *tokens;
    const char *name;
    uint16_t *number; // by code point: 1 + its number, or 0 if it has not appeared
    int64_t distinct;
    bool closed; // the vocabulary was given
    uint32_t previous;
    int64_t line;
} Reader;

static bool add_character(Reader *r, uint32_t character, Error *error) {
    if (!r->number[character]) {
        if (r->closed)
            return BAD_INPUT(error,
                             "%s, line %" PRId64 ": character U+%04" PRIX32
                             " is not in the vocabulary of the --init model",
                             r->name, r->line, character);
        if (r->distinct == MAX_CHARACTERS)
            return BAD_INPUT(
                error, "%s has more than the limit of 65,535 distinct characters; use --tokenizer bytes",
                r->name);
        r->number[character] = (uint16_t)++r->distinct;
    }
    r->tokens->ids[r->tokens->count++] = (uint16_t)(r->number[character] - 1);
    r->line += character == '\n';
    return true;
}

// A CR waits for the next character, which tells whether it was half of a line end.
static bool read_character(Reader *r, uint32_t character, Error *error) {
    const bool lone_return = r->previous == '\r' && character != '\n';
    r->previous = character;
    if (lone_return && !add_character(r, '\r', error)) return false;
    return character == '\r' || add_character(r, character, error);
}

static bool decode(Reader *r, iconv_t decoder, Bytes text, Error *error) {
    // A NUL is valid UTF-8, but in a text file it means UTF-16 or binary data.
    const size_t length = strlen(text.data);
    char *next = text.data + (strncmp(text.data, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0);
    size_t left = length - (size_t)(next - text.data);
    while (left > 0) {
        uint32_t characters[4096];
        char *to = (char *)characters;
        size_t room = sizeof characters;
        if (iconv(decoder, &next, &left, &to, &room) == (size_t)-1 && errno != E2BIG)
            return BAD_INPUT(error, "%s is not valid UTF-8 at byte offset %td (0x%02X); " WAY_OUT, r->name,
                             next - text.data, (unsigned char)*next);
        for (size_t i = 0; i < (sizeof characters - room) / sizeof *characters; i++)
            if (!read_character(r, characters[i], error)) return false;
    }
    if (length < text.size)
        return BAD_INPUT(error, "%s is not UTF-8 text: it has a NUL at byte offset %zu; " WAY_OUT, r->name,
                         length);
    return r->previous != '\r' || add_character(r, '\r', error);
}

static void number_in_ascending_order(Reader *r, Vocabulary *vocabulary) {
    uint16_t *renumbered = allocate((size_t)r->distinct, sizeof *renumbered);
    vocabulary->code_points = allocate((size_t)r->distinct, sizeof *vocabulary->code_points);
    for (uint32_t character = 0; character < CODE_POINTS; character++) {
        if (!r->number[character]) continue;
        renumbered[r->number[character] - 1] = (uint16_t)vocabulary->size;
        vocabulary->code_points[vocabulary->size++] = character;
    }
    for (int64_t i = 0; i < r->tokens->count; i++) r->tokens->ids[i] = renumbered[r->tokens->ids[i]];
    free(renumbered);
}

static bool tokenize_characters(Tokens *tokens, Vocabulary *vocabulary, Bytes text, const char *name,
                                Error *error) {
    iconv_t decoder = iconv_open("UTF-32LE", "UTF-8");
    if ((intptr_t)decoder == -1)
        return FAIL(error, STATUS_SYSTEM, "iconv cannot decode UTF-8: %s", strerror(errno));
    Reader r = {.tokens = tokens, .name = name, .closed = vocabulary->size > 0, .line = 1};
    r.number = allocate(CODE_POINTS, sizeof *r.number);
    for (int64_t i = 0; i < vocabulary->size; i++) r.number[vocabulary->code_points[i]] = (uint16_t)(i + 1);
    const bool decoded = decode(&r, decoder, text, error);
    if (decoded && !r.closed) number_in_ascending_order(&r, vocabulary);
    free(r.number);
    iconv_close(decoder);
    return decoded;
}

bool tokenize(Tokens *tokens, Vocabulary *vocabulary, Bytes text, const char *name, Error *error) {
    *tokens = (Tokens){allocate(text.size, sizeof *tokens->ids), 0};
    if (!vocabulary->bytes) return tokenize_characters(tokens, vocabulary, text, name, error);
    vocabulary->size = 256;
    for (size_t i = 0; i < text.size; i++) tokens->ids[tokens->count++] = (unsigned char)text.data[i];
    return true;
}
