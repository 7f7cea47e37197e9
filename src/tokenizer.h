// From a file's bytes to tokens.
#pragma once

#include "src/files.h"

enum { MAX_CHARACTERS = 65535, CODE_POINTS = 0x110000 };

typedef struct {
    bool bytes;            // the 256 byte values; otherwise characters
    int64_t size;          // 0 while a vocabulary of characters is still to be made
    uint32_t *code_points; // of the characters, ascending
} Vocabulary;

typedef struct {
    uint16_t *ids;
    int64_t count;
} Tokens;

// With an empty vocabulary of characters, makes it from the text; with a given one, refuses any character
// outside it. Characters are UTF-8, less a byte-order mark and the CR of each CRLF. `name` is for errors.
// The caller frees tokens->ids and vocabulary->code_points.
bool tokenize(Tokens *, Vocabulary *, Bytes text, const char *name, Error *);
