// Splits text into words, and merges each word's bytes.
// The pair of the lowest rank is merged first, and among equals the leftmost.
#include "src/data/bpe.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "kernels/numerics/scalar.h"

// GPT-2's pattern. Unicode's White_Space is spelled out, because PCRE2's \s also takes U+180E.
#define SPACE "\\t-\\r\\x{85}\\p{Z}"
static const char PATTERN[] = "'(?:[stmd]|re|ve|ll)| ?\\p{L}+| ?\\p{N}+| ?[^" SPACE "\\p{L}\\p{N}]+|[" SPACE
                              "]+(?![^" SPACE "])|[" SPACE "]+";

#define NOWHERE UINT32_MAX
enum { WINDOW = 4096 };

// A word is a linked list, and its pairs wait in a heap. A scan for each merge would be quadratic.
typedef struct {
    uint32_t previous, next; // `next` is 0 once it has been merged away
    uint16_t id;
} Symbol;

typedef struct {
    const Bpe *bpe;
    uint16_t *ids;
    int64_t count;
    Symbol *symbols;
    uint64_t *heap; // Each entry has a pair's rank in its high 32 bits, and its left symbol's index below.
    size_t room, waiting;
} Encoder;

static void heap_push(Encoder *e, uint64_t item) {
    size_t at = e->waiting++;
    for (; at > 0 && e->heap[(at - 1) / 2] > item; at = (at - 1) / 2) e->heap[at] = e->heap[(at - 1) / 2];
    e->heap[at] = item;
}

static uint64_t heap_pop(Encoder *e) {
    const uint64_t least = e->heap[0], last = e->heap[--e->waiting];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < e->waiting; at = child) {
        child += child + 1 < e->waiting && e->heap[child + 1] < e->heap[child];
        if (last <= e->heap[child]) break;
        e->heap[at] = e->heap[child];
    }
    e->heap[at] = last;
    return least;
}

static Merge merge_at(const Encoder *e, uint32_t left) {
    if (left == NOWHERE || e->symbols[left].next == NOWHERE || e->symbols[left].next == 0) return (Merge){0};
    return *bpe_merge_slot(e->bpe, e->symbols[left].id, e->symbols[e->symbols[left].next].id);
}

static void offer_pair(Encoder *e, uint32_t left) {
    const Merge merge = merge_at(e, left);
    if (merge.rank) heap_push(e, (uint64_t)merge.rank << 32 | left);
}

// Leaves the symbols from 0 on linked as the tokens of those bytes.
static void merge_bytes(Encoder *e, const uint8_t *word, uint32_t length) {
    if (length > e->room) {
        free(e->symbols);
        free(e->heap);
        e->room = length;
        e->symbols = allocate(length, sizeof *e->symbols);
        e->heap = allocate(2 * (size_t)length, sizeof *e->heap); // a merge takes one pair and offers two
    }
    for (uint32_t i = 0; i < length; i++)
        e->symbols[i] =
            (Symbol){i ? i - 1 : NOWHERE, i + 1 < length ? i + 1 : NOWHERE, e->bpe->of_byte[word[i]]};
    for (uint32_t i = 0; i + 1 < length; i++) offer_pair(e, i);
    while (e->waiting > 0) {
        const uint64_t item = heap_pop(e);
        const uint32_t at = (uint32_t)item;
        const Merge merge = merge_at(e, at);
        if (merge.rank != item >> 32) continue; // one of the two has changed since
        Symbol *left = &e->symbols[at], *right = &e->symbols[left->next];
        left->id = merge.merged;
        left->next = right->next;
        right->next = 0;
        if (left->next != NOWHERE) e->symbols[left->next].previous = at;
        offer_pair(e, left->previous);
        offer_pair(e, at);
    }
}

// The heap of a huge word would miss the cache at every merge, so such a word is taken a window at a time.
// Tokens are a word's encoding exactly if each two neighbours are the encoding of their own bytes. So a
// window starts at one of the last tokens, and fits if it begins with that token again. Otherwise it starts
// earlier.
static void encode_long_word(Encoder *e, const uint8_t *word, uint32_t length) {
    uint32_t *starts = allocate(length, sizeof *starts); // the byte at which each token begins
    uint16_t *ids = e->ids + e->count;
    int64_t count = 0;
    for (uint32_t done = 0, end; done < length; done = end) {
        int64_t kept;
        for (int64_t back = 8;; back *= 2) {
            kept = max_i64(0, count - back);
            end = (uint32_t)min_i64(length, done + max_i64(WINDOW, done - starts[kept]));
            merge_bytes(e, word + starts[kept], end - starts[kept]);
            if (kept == 0 || e->symbols[0].id == ids[kept]) break;
        }
        const uint32_t offset = starts[kept];
        count = kept;
        for (uint32_t i = 0; i != NOWHERE; i = e->symbols[i].next) {
            starts[count] = offset + i;
            ids[count++] = e->symbols[i].id;
        }
    }
    e->count += count;
    free(starts);
}

static void encode_word(Encoder *e, const uint8_t *word, uint32_t length) {
    if (length > WINDOW) {
        encode_long_word(e, word, length);
        return;
    }
    merge_bytes(e, word, length);
    for (uint32_t i = 0; length > 0 && i != NOWHERE; i = e->symbols[i].next)
        e->ids[e->count++] = e->symbols[i].id;
}

// Returns PCRE2's status, which is negative if it failed.
static int encode_words(Encoder *e, const pcre2_code *pattern, pcre2_match_data *match, const char *text,
                        size_t length) {
    for (size_t at = 0, end; at < length; at = end) {
        const int status =
            pcre2_match(pattern, (PCRE2_SPTR)text, length, at, PCRE2_NO_UTF_CHECK, match, NULL);
        if (status < 0) return status;
        end = pcre2_get_ovector_pointer(match)[1];
        encode_word(e, (const uint8_t *)text + at, (uint32_t)(end - at));
    }
    return 0;
}

// Returns the longest special token that the text starts with, or -1.
static int32_t special_at(const Bpe *bpe, const char *text) {
    int32_t found = -1;
    for (int i = 0; i < bpe->special_count; i++) {
        const Bytes piece = bpe->pieces[bpe->special[i]];
        if (*text == *piece.data && strncmp(text, piece.data, piece.size) == 0 &&
            (found < 0 || piece.size > bpe->pieces[found].size))
            found = bpe->special[i];
    }
    return found;
}

bool bpe_encode(uint16_t *ids, int64_t *count, const Bpe *bpe, Bytes text, Error *error) {
    int status;
    size_t offset;
    pcre2_code *pattern = pcre2_compile((PCRE2_SPTR)PATTERN, PCRE2_ZERO_TERMINATED,
                                        PCRE2_UTF | PCRE2_ANCHORED, &status, &offset, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    Encoder e = {.bpe = bpe, .ids = ids};
    if (pattern) {
        status = 0;
        pcre2_jit_compile(pattern, PCRE2_JIT_COMPLETE);
    }
    for (size_t start = 0; status == 0 && start < text.size;) {
        size_t end = start;
        int32_t special = -1;
        while (end < text.size && (special = special_at(bpe, text.data + end)) < 0) end++;
        status = encode_words(&e, pattern, match, text.data + start, end - start);
        if (special >= 0) ids[e.count++] = (uint16_t)special;
        start = end + (special >= 0 ? bpe->pieces[special].size : 0);
    }
    *count = e.count;
    free(e.symbols);
    free(e.heap);
    pcre2_match_data_free(match);
    pcre2_code_free(pattern);
    if (status == 0) return true;
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(status, cause, sizeof cause);
    return FAIL(error, STATUS_SYSTEM, "PCRE2 cannot split the text: %s", (const char *)cause);
}
