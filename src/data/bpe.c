// Finds the added tokens, splits the text between them into words, and merges each word's bytes.
// The pair of the lowest rank is merged first, and among equals the leftmost.
#include "src/data/bpe.h"

#include <stdlib.h>

#include "kernels/numerics/scalar.h"
#include "src/base/text.h"

#define NOWHERE UINT32_MAX
enum { WINDOW = 4096 };

// A word is a linked list, and its pairs wait in a heap. A scan for each merge would be quadratic.
typedef struct {
    uint32_t previous, next; // `next` is 0 once it has been merged away
    int32_t id;
} Symbol;

typedef struct {
    const Bpe *bpe;
    int32_t *ids;
    int64_t count, capacity;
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
    int32_t *ids = e->ids + e->count;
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

static void merge_word(Encoder *e, const uint8_t *word, uint32_t length) {
    if (length > WINDOW) {
        encode_long_word(e, word, length);
        return;
    }
    merge_bytes(e, word, length);
    for (uint32_t i = 0; length > 0 && i != NOWHERE; i = e->symbols[i].next)
        e->ids[e->count++] = e->symbols[i].id;
}

// A token for each byte is nearly always enough, but normalizing can make a text longer.
static void make_room(Encoder *e, size_t more) {
    if (e->count + (int64_t)more <= e->capacity) return;
    e->capacity = 2 * (e->count + (int64_t)more);
    int32_t *ids = realloc(e->ids, (size_t)e->capacity * sizeof *ids);
    if (!ids) exit_out_of_memory((size_t)e->capacity * sizeof *ids);
    e->ids = ids;
}

// Returns the token that stands for just those bytes, or NO_TOKEN.
static int32_t whole_word(const Bpe *bpe, const uint8_t *word, size_t length) {
    char *name = allocate(length + 1, 2), *to = name;
    for (size_t i = 0; i < length; i++) to += text_put_character(to, bpe_character_of(word[i]));
    const int32_t id = bpe_id_of(bpe, name);
    free(name);
    // An added token that happens to have this name stands for its own text, which is longer.
    return id != NO_TOKEN && bpe->pieces[id].size == length ? id : NO_TOKEN;
}

// The tokenizers library drops a byte that has no token, and merges across the gap.
static void merge_known_bytes(Encoder *e, const uint8_t *word, size_t length) {
    uint8_t *known = allocate(length, 1);
    uint32_t count = 0;
    for (size_t i = 0; i < length; i++)
        if (e->bpe->of_byte[word[i]] != NO_TOKEN) known[count++] = word[i];
    merge_word(e, known, count);
    free(known);
}

static void encode_word(void *encoder, const char *text, size_t length) {
    Encoder *e = encoder;
    const uint8_t *word = (const uint8_t *)text;
    make_room(e, length);
    const int32_t whole = e->bpe->ignore_merges ? whole_word(e->bpe, word, length) : NO_TOKEN;
    bool all_known = true;
    for (size_t i = 0; i < length; i++) all_known &= e->bpe->of_byte[word[i]] != NO_TOKEN;
    if (whole != NO_TOKEN)
        e->ids[e->count++] = whole;
    else if (all_known)
        merge_word(e, word, (uint32_t)length);
    else
        merge_known_bytes(e, word, length);
}

// Returns the longest of those tokens that the text starts with, or NULL.
static const AddedToken *added_at(const AddedTokens *added, const char *text, size_t length) {
    if (!added->may_start[(uint8_t)*text]) return NULL;
    const AddedToken *found = NULL;
    for (const AddedToken *t = added->tokens; t < added->tokens + added->count; t++)
        if (t->text.size <= length && memcmp(text, t->text.data, t->text.size) == 0 &&
            (!found || t->text.size > found->text.size))
            found = t;
    return found;
}

typedef bool (*Stage)(Encoder *, const char *text, size_t length, Error *);

// Takes those tokens out of the text, and leaves what lies between them to the next stage.
static bool encode_around(Encoder *e, const AddedTokens *added, Stage next, const char *text, size_t length,
                          Error *error) {
    for (size_t start = 0; start < length;) {
        size_t end = start;
        const AddedToken *token = NULL;
        while (end < length && !(token = added_at(added, text + end, length - end))) end++;
        if (!next(e, text + start, end - start, error)) return false;
        if (!token) break;
        make_room(e, 1);
        e->ids[e->count++] = token->id;
        start = end + token->text.size;
    }
    return true;
}

static bool encode_words(Encoder *e, const char *text, size_t length, Error *error) {
    return splitter_run(e->bpe->splitter, text, length, encode_word, e, error);
}

static bool encode_normalized(Encoder *e, const char *text, size_t length, Error *error) {
    const Bpe *bpe = e->bpe;
    if (!splitter_normalizes(bpe->splitter))
        return encode_around(e, &bpe->normalized, encode_words, text, length, error);
    const Bytes normal = splitter_normalize(bpe->splitter, text, length);
    const bool encoded = encode_around(e, &bpe->normalized, encode_words, normal.data, normal.size, error);
    free(normal.data);
    return encoded;
}

bool bpe_encode(Tokens *tokens, const Bpe *bpe, Bytes text, Error *error) {
    Encoder e = {.bpe = bpe, .ids = tokens->ids, .capacity = (int64_t)text.size + 1};
    if (bpe->start != NO_TOKEN) e.ids[e.count++] = bpe->start;
    const bool encoded = encode_around(&e, &bpe->raw, encode_normalized, text.data, text.size, error);
    *tokens = (Tokens){e.ids, e.count};
    free(e.symbols);
    free(e.heap);
    return encoded;
}
