// GPT-2's byte-level BPE (Radford et al., 2019): its tables (bpe_tables.c), and text to tokens (bpe.c).
#pragma once

#include "src/base/json.h"

#define END_OF_TEXT "<|endoftext|>"
enum { MAX_TOKENS = 1 << 16 };

typedef struct {
    uint32_t pair; // The left token is in the high 16 bits.
    uint32_t rank; // from 1; 0 in a free slot
    uint16_t merged;
} Merge;

typedef struct {
    cJSON *json; // "vocab", "merges" and "special", as a weights file holds them
    int64_t size;
    Bytes *pieces; // what each token stands for
    uint16_t of_byte[256];
    Merge *merges; // a hash table
    uint32_t merge_slots;
    uint16_t *special; // tokens whose text is never split or merged
    int special_count;
} Bpe;

// Whether a folder has tokenizer.json, or vocab.json and merges.txt.
bool bpe_in_folder(const char *folder);
// Free the result even if these fail. The second takes the JSON over; `name` is for errors.
bool bpe_read_folder(Bpe **, const char *folder, Error *);
bool bpe_from_json(Bpe **, cJSON *, const char *name, Error *);
void bpe_free(Bpe *);

// Returns the printable character that stands for a byte in those files.
uint32_t bpe_character_of(uint8_t byte);
// Returns the slot of that pair's merge, or else a free slot.
Merge *bpe_merge_slot(const Bpe *, uint16_t left, uint16_t right);

// The text is valid UTF-8 with no NUL. `ids` has room for a token per byte.
bool bpe_encode(uint16_t *ids, int64_t *count, const Bpe *, Bytes text, Error *);
