// Builds a BPE's tables from its description.
#include <stdlib.h>

#include "kernels/numerics/random.h"
#include "src/base/text.h"
#include "src/data/bpe.h"

enum { STAND_IN_CHARACTERS = 324 };

// A visible Latin-1 character stands for itself, and the 68 other bytes follow U+00FF in their order.
uint32_t bpe_character_of(uint8_t byte) {
    if (byte <= ' ') return 256u + byte;
    if (byte >= 127 && byte <= 160) return 289u + byte - 127;
    return byte == 173 ? 323 : byte;
}

// A hash table is kept under half full.
static uint32_t slots_for(int count) {
    uint32_t slots = 1;
    while (slots <= 2 * (uint32_t)count) slots *= 2;
    return slots;
}

Merge *bpe_merge_slot(const Bpe *bpe, int32_t left, int32_t right) {
    for (uint64_t at = random_mix((uint64_t)left << 32 | (uint64_t)right);; at++) {
        Merge *slot = &bpe->merges[at & (bpe->merge_slots - 1)];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

static int32_t *name_slot(const Bpe *bpe, const char *name) {
    uint64_t hash = 0;
    for (const char *c = name; *c; c++) hash = 257 * hash + (uint8_t)*c;
    for (uint64_t at = random_mix(hash);; at++) {
        int32_t *slot = &bpe->by_name[at & (bpe->name_slots - 1)];
        if (!*slot || strcmp(bpe->names[*slot - 1], name) == 0) return slot;
    }
}

int32_t bpe_id_of(const Bpe *bpe, const char *name) { return *name_slot(bpe, name) - 1; }

static void name_token(Bpe *bpe, int64_t id, const char *name) {
    bpe->names[id] = name;
    *name_slot(bpe, name) = (int32_t)id + 1;
}

static bool read_vocabulary(Bpe *bpe, const char *name, Error *error) {
    const cJSON *vocab = json_member(bpe->json, "vocab"), *entry;
    const int size = cJSON_IsObject(vocab) ? cJSON_GetArraySize(vocab) : 0,
              room = size + cJSON_GetArraySize(json_member(bpe->json, "special"));
    if (size == 0) return BAD_INPUT(error, "%s is damaged: it has no vocabulary", name);
    bpe->size = size;
    bpe->names = allocate((size_t)room, sizeof *bpe->names);
    bpe->pieces = allocate((size_t)room, sizeof *bpe->pieces);
    bpe->name_slots = slots_for(room);
    bpe->by_name = allocate(bpe->name_slots, sizeof *bpe->by_name);
    cJSON_ArrayForEach (entry, vocab) {
        const int64_t id = json_count(entry);
        if (id < 0 || id >= size || bpe->names[id])
            return BAD_INPUT(error, "%s is damaged: token \"%.50s\" has no id of its own below %d", name,
                             entry->string, size);
        name_token(bpe, id, entry->string);
    }
    for (int byte = 0; byte < 256; byte++) {
        char text[5] = "";
        text_put_character(text, bpe_character_of((uint8_t)byte));
        bpe->of_byte[byte] = bpe_id_of(bpe, text);
    }
    return true;
}

// The line is two tokens with a space between them.
static bool add_merge(Bpe *bpe, const char *line, uint32_t rank) {
    const char *space = line ? strchr(line, ' ') : NULL;
    if (!space) return false;
    char *joined = text_copy(line), *gap = joined + (space - line);
    *gap = '\0';
    const int32_t left = bpe_id_of(bpe, joined), right = bpe_id_of(bpe, gap + 1);
    memmove(gap, gap + 1, strlen(gap + 1) + 1);
    const int32_t merged = bpe_id_of(bpe, joined);
    free(joined);
    if (left == NO_TOKEN || right == NO_TOKEN || merged == NO_TOKEN) return false;
    *bpe_merge_slot(bpe, left, right) = (Merge){left, right, merged, rank};
    return true;
}

static bool read_merges(Bpe *bpe, const char *name, Error *error) {
    const cJSON *merges = json_member(bpe->json, "merges"), *merge;
    bpe->merge_slots = slots_for(cJSON_GetArraySize(merges));
    bpe->merges = allocate(bpe->merge_slots, sizeof *bpe->merges);
    uint32_t rank = 0;
    cJSON_ArrayForEach (merge, merges) {
        if (!add_merge(bpe, cJSON_GetStringValue(merge), ++rank))
            return BAD_INPUT(error, "%s is damaged: merge %u is not of two tokens that make a third", name,
                             rank);
    }
    return true;
}

static Bytes bytes_of(const char *text) { return (Bytes){text_copy(text), strlen(text)}; }

static void add_token(Bpe *bpe, const char *text, bool is_normalized) {
    if (bpe_id_of(bpe, text) == NO_TOKEN) {
        const cJSON *entry =
            cJSON_AddNumberToObject(json_member(bpe->json, "vocab"), text, (double)bpe->size);
        name_token(bpe, bpe->size++, entry->string);
    }
    const Bytes sought = is_normalized && splitter_normalizes(bpe->splitter)
                             ? splitter_normalize(bpe->splitter, text, strlen(text))
                             : bytes_of(text);
    AddedTokens *added = is_normalized ? &bpe->normalized : &bpe->raw;
    added->tokens = array_with_room(added->tokens, added->count, sizeof *added->tokens);
    added->tokens[added->count++] = (AddedToken){bpe_id_of(bpe, text), sought};
    added->may_start[(uint8_t)*sought.data] = true;
}

// "normalized" lists some of the "special" tokens, in the same order.
static bool read_added_tokens(Bpe *bpe, const char *name, Error *error) {
    const cJSON *normalized = cJSON_GetArrayItem(json_member(bpe->json, "normalized"), 0), *item;
    cJSON_ArrayForEach (item, json_member(bpe->json, "special")) {
        const char *text = cJSON_GetStringValue(item);
        if (!text || !*text || text_valid_length(text, strlen(text)) < strlen(text))
            return BAD_INPUT(error, "%s is damaged: an added token is empty, or is not text", name);
        const bool is_normalized = normalized && cJSON_Compare(item, normalized, true);
        if (is_normalized) normalized = normalized->next;
        add_token(bpe, text, is_normalized);
    }
    return true;
}

// Returns which tokens are a byte or come of a merge. The caller frees the flags.
static bool *made_of_bytes(const Bpe *bpe) {
    bool *made = allocate((size_t)bpe->size, sizeof *made);
    for (size_t i = 0; i < bpe->merge_slots; i++) made[bpe->merges[i].merged] |= bpe->merges[i].rank > 0;
    for (int byte = 0; byte < 256; byte++)
        if (bpe->of_byte[byte] != NO_TOKEN) made[bpe->of_byte[byte]] = true;
    return made;
}

// Returns the bytes that a name's characters stand for, or the name itself if one of them stands for none.
static Bytes piece_of(const char *name, const int *byte_of) {
    Bytes piece = {allocate(strlen(name) + 1, 1), 0};
    for (const char *c = name; *c;) {
        const uint32_t character = text_next_character(&c);
        if (character >= STAND_IN_CHARACTERS || byte_of[character] < 0) {
            free(piece.data);
            return bytes_of(name);
        }
        piece.data[piece.size++] = (char)byte_of[character];
    }
    return piece;
}

// An added token stands for its own text, unless the BPE makes it too: "é" is also the name of byte 0xE9.
static void fill_pieces(Bpe *bpe) {
    bool *made = made_of_bytes(bpe);
    const AddedTokens *lists[] = {&bpe->raw, &bpe->normalized};
    for (int list = 0; list < 2; list++) {
        for (int i = 0; i < lists[list]->count; i++) {
            const int32_t id = lists[list]->tokens[i].id;
            if (!made[id] && !bpe->pieces[id].data) bpe->pieces[id] = bytes_of(bpe->names[id]);
        }
    }
    free(made);
    int byte_of[STAND_IN_CHARACTERS];
    memset(byte_of, -1, sizeof byte_of);
    for (int byte = 0; byte < 256; byte++) byte_of[bpe_character_of((uint8_t)byte)] = byte;
    for (int64_t id = 0; id < bpe->size; id++)
        if (!bpe->pieces[id].data) bpe->pieces[id] = piece_of(bpe->names[id], byte_of);
}

static int32_t stored_id(const Bpe *bpe, const char *key, int32_t fallback) {
    const int64_t id = json_count(json_member(bpe->json, key));
    return id >= 0 && id < bpe->size ? (int32_t)id : fallback;
}

bool bpe_from_json(Bpe **made, cJSON *json, const char *name, Error *error) {
    Bpe *bpe = *made = allocate(1, sizeof *bpe);
    bpe->json = json;
    if (!splitter_open(&bpe->splitter, json_member(json, "normalizer"), json_member(json, "pre_tokenizer"),
                       error) ||
        !read_vocabulary(bpe, name, error) || !read_merges(bpe, name, error) ||
        !read_added_tokens(bpe, name, error))
        return false;
    fill_pieces(bpe);
    bpe->ignore_merges = cJSON_IsTrue(json_member(json, "ignore_merges"));
    bpe->start = stored_id(bpe, "start", NO_TOKEN);
    bpe->end = stored_id(bpe, "end", bpe_id_of(bpe, END_OF_TEXT));
    return true;
}

// The description leaves out what is as in GPT-2.
void bpe_set_ends(Bpe *bpe, int32_t start, int32_t end) {
    if (start != NO_TOKEN) cJSON_AddNumberToObject(bpe->json, "start", bpe->start = start);
    if (end != NO_TOKEN && end != bpe->end) cJSON_AddNumberToObject(bpe->json, "end", bpe->end = end);
}

static bool is_two_tokens(const Bpe *bpe, const char *text) {
    char left[256];
    for (size_t length = 1; length < sizeof left && text[length - 1] && text[length]; length++) {
        snprintf(left, length + 1, "%s", text);
        if (bpe_id_of(bpe, left) != NO_TOKEN && bpe_id_of(bpe, text + length) != NO_TOKEN) return true;
    }
    return false;
}

bool bpe_check_merges_whole(const Bpe *bpe, const char *name, Error *error) {
    bool *reached = made_of_bytes(bpe), whole = true;
    for (int i = 0; i < bpe->raw.count; i++) reached[bpe->raw.tokens[i].id] = true;
    for (int i = 0; i < bpe->normalized.count; i++) reached[bpe->normalized.tokens[i].id] = true;
    for (int64_t id = 0; whole && id < bpe->size; id++)
        if (!reached[id] && is_two_tokens(bpe, bpe->names[id]))
            whole = BAD_INPUT(error, "%s is damaged or cut short: no merge makes the token \"%.50s\"", name,
                              bpe->names[id]);
    free(reached);
    return whole;
}

static void added_tokens_free(AddedTokens *added) {
    for (int i = 0; i < added->count; i++) free(added->tokens[i].text.data);
    free(added->tokens);
}

void bpe_free(Bpe *bpe) {
    if (!bpe) return;
    for (int64_t i = 0; i < bpe->size; i++) free(bpe->pieces[i].data);
    free(bpe->pieces);
    free(bpe->names);
    free(bpe->by_name);
    free(bpe->merges);
    added_tokens_free(&bpe->raw);
    added_tokens_free(&bpe->normalized);
    splitter_free(bpe->splitter);
    cJSON_Delete(bpe->json);
    free(bpe);
}
