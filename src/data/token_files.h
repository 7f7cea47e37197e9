// A token file holds 16-bit ids, with llm.c's header or bare as nanoGPT's.
// It is mapped, not read into memory.
#pragma once

#include "src/base/mapped_file.h"
#include "src/data/tokenizer.h"

typedef struct {
    const uint16_t *ids;
    int64_t first, count; // in the stream
    MappedFile *file;     // This holds the ids. If it is NULL, they are allocated.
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

// Reads a token of that segment. One that a changed file has put outside the vocabulary reads as 0.
static inline int32_t stream_token(const TokenStream *s, const Segment *segment, int64_t index) {
    const int32_t id = segment->ids[index - segment->first];
    if (!segment->file) return id;
    segment->file->needs_check = true;
    if (id < s->vocab) return id;
    segment->file->is_damaged = true;
    return 0;
}
// Fails if a file has changed from which tokens were read since the last check.
bool stream_check(const TokenStream *, Error *);

// `paths` is a file, or files and shell patterns with commas between them. Each is read once, to add it to
// the digest and to refuse an id that is not below `vocab`.
bool token_files_open(TokenStream *, const char *paths, bool has_headers, int64_t vocab, Sha256 *digest,
                      Error *);
// Whether a regular file starts with llm.c's header.
bool token_file_has_header(const char *path);
void token_file_write(FILE *, Tokens, bool has_header);
