#include "src/data/token_files.h"

#include <glob.h>
#include <inttypes.h>
#include <stdlib.h>

#include "kernels/numerics/scalar.h"

// The header is 256 32-bit words: the magic number, the version, the count of tokens, and zeros.
enum { HEADER_WORDS = 256, GPT2_MAGIC = 20240520, GPT2_VERSION = 1, LLAMA_MAGIC = 20240801 };
enum { SCAN_TOKENS = 1 << 22 };

static void add_segment(TokenStream *s, Segment segment) {
    s->segments = array_with_room(s->segments, s->segment_count, sizeof segment);
    segment.first = s->count;
    s->segments[s->segment_count++] = segment;
    s->count += segment.count;
}

void stream_add_tokens(TokenStream *s, Tokens tokens) {
    add_segment(s, (Segment){.ids = tokens.ids, .count = tokens.count});
}

void stream_close(TokenStream *s) {
    for (const Segment *segment = s->segments; segment && segment < s->segments + s->segment_count;
         segment++) {
        if (!segment->file) free((void *)segment->ids);
        mapped_file_close(segment->file);
    }
    free(s->segments);
    *s = (TokenStream){0};
}

const Segment *stream_segment_at(const TokenStream *s, int64_t index) {
    const Segment *segment = s->segments;
    for (int64_t left = s->segment_count; left > 1; left -= left / 2)
        if (segment[left / 2].first <= index) segment += left / 2;
    return segment;
}

bool stream_check(const TokenStream *s, Error *error) {
    for (int64_t i = 0; i < s->segment_count; i++) {
        MappedFile *file = s->segments[i].file;
        if (file && file->needs_check && !mapped_file_check(file, error)) return false;
    }
    return true;
}

bool token_file_has_header(const char *path) {
    FILE *file = path_is_file(path) ? fopen(path, "rb") : NULL;
    if (!file) return false;
    uint32_t magic;
    const bool read = fread(&magic, sizeof magic, 1, file) == 1;
    fclose(file);
    return read && (magic == GPT2_MAGIC || magic == LLAMA_MAGIC);
}

static bool map_token_file(Segment *segment, const char *path, Error *error) {
    if (path_is_folder(path))
        return BAD_INPUT(
            error, "%s is not a file; for the token files in a folder, give a pattern such as 'DIR/*.bin'",
            path);
    if (!mapped_file_open(&segment->file, path, error)) return false;
    if (segment->file->size == 0) return BAD_INPUT(error, "%s is empty", path);
    segment->ids = (const uint16_t *)segment->file->data;
    segment->count = (int64_t)segment->file->size / 2;
    return true;
}

static bool skip_header(Segment *segment, const char *path, Error *error) {
    const uint32_t *header = (const uint32_t *)segment->file->data;
    if (segment->count < 2 * HEADER_WORDS)
        return BAD_INPUT(error, "%s is truncated: it ends within its header", path);
    if (header[0] != GPT2_MAGIC || header[1] != GPT2_VERSION)
        return BAD_INPUT(error, "%s is %s of version %" PRIu32 "; this program reads GPT-2's, of version 1",
                         path, header[0] == LLAMA_MAGIC ? "a Llama 3 token file" : "a token file", header[1]);
    segment->ids += 2 * HEADER_WORDS;
    segment->count -= 2 * HEADER_WORDS;
    if (header[2] == (uint32_t)segment->count) return true;
    return BAD_INPUT(
        error, "%s is truncated or damaged: its header counts %" PRIu32 " tokens, and it holds %" PRId64,
        path, header[2], segment->count);
}

static bool check_layout(Segment *segment, const char *path, bool has_header, Error *error) {
    if (token_file_has_header(path) != has_header)
        return BAD_INPUT(
            error,
            has_header
                ? "%s has no header of llm.c; for bare ids, as nanoGPT's are, give --data-format uint16"
                : "%s starts with a header of llm.c; give --data-format llmc",
            path);
    if (segment->file->size % 2)
        return BAD_INPUT(error, "%s is truncated or not 16-bit tokens: it has an odd number of bytes", path);
    return !has_header || skip_header(segment, path, error);
}

// A bad id found now costs nothing, and one found at its step might cost a night.
static bool scan(TokenStream *s, const Segment *segment, const char *path, int64_t vocab, Error *error) {
    const int64_t header_bytes = (const char *)segment->ids - segment->file->data;
    for (int64_t at = 0; at < segment->count; at += SCAN_TOKENS) {
        const int64_t count = min_i64(SCAN_TOKENS, segment->count - at);
        const uint16_t *ids = segment->ids + at;
        uint16_t largest = 0;
        for (int64_t i = 0; i < count; i++) largest = ids[i] > largest ? ids[i] : largest;
        for (int64_t i = 0; largest >= vocab; i++)
            if (ids[i] >= vocab)
                return BAD_INPUT(error,
                                 "%s: token %d at position %" PRId64 " (byte offset %" PRId64
                                 ") is outside the vocabulary of %" PRId64,
                                 path, ids[i], at + i, header_bytes + 2 * (at + i), vocab);
        s->vocab = max_i64(s->vocab, largest + 1);
        mapped_file_release(segment->file);
    }
    return true;
}

static bool list_files(glob_t *files, const char *paths, Error *error) {
    Text item;
    int flags = 0;
    for (const char *cursor = paths; list_next(&cursor, item); flags = GLOB_APPEND)
        if (glob(item, flags, NULL, files) != 0)
            return *item ? BAD_INPUT(error, "cannot read %s: no such file", item)
                         : BAD_INPUT(error, "%s has an empty name between its commas", paths);
    return true;
}

bool token_files_open(TokenStream *s, const char *paths, bool has_headers, int64_t vocab, Sha256 *digest,
                      Error *error) {
    glob_t files = {0};
    const bool single = path_exists(paths); // whose name may have a comma or a bracket
    bool opened = single || list_files(&files, paths, error);
    for (size_t i = 0; opened && i < (single ? 1 : files.gl_pathc); i++) {
        const char *path = single ? paths : files.gl_pathv[i];
        Segment segment = {0};
        opened = map_token_file(&segment, path, error) && check_layout(&segment, path, has_headers, error) &&
                 scan(s, &segment, path, vocab, error);
        if (opened) mapped_file_hash(segment.file, digest);
        add_segment(s, segment);
    }
    if (!single) globfree(&files);
    return opened;
}

void token_file_write(FILE *stream, Tokens tokens, bool has_header) {
    const uint32_t header[HEADER_WORDS] = {GPT2_MAGIC, GPT2_VERSION, (uint32_t)tokens.count};
    if (has_header) fwrite(header, sizeof header, 1, stream);
    fwrite(tokens.ids, sizeof *tokens.ids, (size_t)tokens.count, stream);
}
