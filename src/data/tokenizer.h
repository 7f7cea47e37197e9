// Turns a file's bytes into tokens, and tokens back into text.
#pragma once

#include "src/base/choice.h"
#include "src/base/text.h"
#include "src/data/bpe.h"

enum { MAX_CHARACTERS = 65535 };

// A model with no tokenizer knows only token ids.
typedef enum { TOKENIZER_CHAR, TOKENIZER_BYTES, TOKENIZER_BPE, TOKENIZER_NONE } TokenizerKind;
extern const Choice TOKENIZERS[];

typedef struct {
    TokenizerKind kind;
    int64_t size;          // 0 with no tokenizer, and while a vocabulary of characters is still to be made
    uint32_t *code_points; // the characters, in ascending order
    Bpe *bpe;
} Vocabulary;

// Returns a vocabulary that needs no table, or whose table is still to come.
static inline Vocabulary vocabulary_of(TokenizerKind kind) {
    return (Vocabulary){.kind = kind, .size = kind == TOKENIZER_BYTES ? 256 : 0};
}
void vocabulary_free(Vocabulary *);
// Returns the id of <|endoftext|>, or -1.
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
