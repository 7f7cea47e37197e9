// A token file holds 16-bit ids, with llm.c's header or bare as nanoGPT's.
// It is mapped, not read into memory.
#pragma once

#include <openssl/evp.h>

#include "src/data/tokenizer.h"

typedef struct {
    const uint16_t *ids;
    int64_t first, count; // in the stream
    void *memory;         // This holds the ids. It is mapped if it has a size, and otherwise allocated.
    size_t mapped_bytes;
} Segment;

// A stream is the tokens of some files, end to end.
typedef struct {
    Segment *segments;
    int64_t segment_count, count;
    int64_t vocab; // 1 + the largest id that was mapped
} TokenStream;

// Takes the tokens over.
void stream_add_tokens(TokenStream *, Tokens);
void stream_close(TokenStream *);
const Segment *stream_segment_at(const TokenStream *, int64_t index);

// `paths` is a file, or files and shell patterns with commas between them. Each is read once, to add it to
// the digest and to refuse an id that is not below `vocab`.
bool token_files_open(TokenStream *, const char *paths, bool has_headers, int64_t vocab, EVP_MD_CTX *digest,
                      Error *);
// Whether a regular file starts with llm.c's header.
bool token_file_has_header(const char *path);
bool token_file_write(const char *path, Tokens, bool has_header, Error *);
