// From a file's bytes to tokens, and back.
#pragma once

#include "src/base/text.h"
#include "src/data/bpe.h"

enum { MAX_CHARACTERS = 65535 };

// With none, a model knows only token ids.
typedef enum {
    TOKENIZER_CHAR,
    TOKENIZER_BYTES,
    TOKENIZER_BPE,
    TOKENIZER_NONE,
    TOKENIZER_KINDS
} TokenizerKind;
extern const char *const TOKENIZER_NAMES[TOKENIZER_KINDS];
// TOKENIZER_KINDS if there is none of that name, which may be NULL.
TokenizerKind tokenizer_called(const char *name);

typedef struct {
    TokenizerKind kind;
    int64_t size;          // 0 with no tokenizer, and while a vocabulary of characters is still to be made
    uint32_t *code_points; // of the characters, ascending
    Bpe *bpe;
} Vocabulary;

// Of a kind that needs no table, or with its table still to come.
static inline Vocabulary vocabulary_of(TokenizerKind kind) {
    return (Vocabulary){.kind = kind, .size = kind == TOKENIZER_BYTES ? 256 : 0};
}
void vocabulary_free(Vocabulary *);
// The id of <|endoftext|>, or -1.
int32_t vocabulary_end_of_text(const Vocabulary *);

typedef struct {
    uint16_t *ids;
    int64_t count;
} Tokens;

// With an empty vocabulary of characters, makes it from the text; with a given one, refuses any character
// outside it. Unless the tokens are bytes, the text is cleaned in place. `name` is for errors.
// The caller frees tokens->ids.
bool tokenize(Tokens *, Vocabulary *, Bytes text, const char *name, Error *);
void token_write(TextStream *, const Vocabulary *, int32_t id);
