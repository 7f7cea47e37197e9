// Byte-level BPE (Radford et al., 2019): its tables (bpe_tables.c), and text to tokens (bpe.c).
#pragma once

#include "src/data/splitter.h"

#define END_OF_TEXT "<|endoftext|>"
enum { MAX_TOKENS = 1 << 24, NO_TOKEN = -1 };

typedef struct {
    int32_t *ids;
    int64_t count;
} Tokens;

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; // from 1; 0 in a free slot
} Merge;

// An added token is found in the text as a whole, and is never split or merged.
typedef struct {
    int32_t id;
    Bytes text;
} AddedToken;

typedef struct {
    AddedToken *tokens;
    int count;
    bool may_start[256]; // whether some token starts with that byte
} AddedTokens;

typedef struct {
    cJSON *json; // the description that a weights file holds; see docs/settings-and-logs.md
    int64_t size;
    const char **names;   // each token as the files spell it
    Bytes *pieces;        // what each token stands for
    int32_t of_byte[256]; // NO_TOKEN for a byte that the vocabulary lacks
    int32_t *by_name;     // a hash table of 1 + id
    Merge *merges;        // a hash table
    uint32_t name_slots, merge_slots;
    bool ignore_merges;          // A word that is in the vocabulary is that token, whatever the merges say.
    AddedTokens raw, normalized; // The first are found before the text is normalized, and the second after.
    Splitter *splitter;
    int32_t start, end; // Each text gets the first in front. Either may be NO_TOKEN.
} Bpe;

// Takes the description over, and gives the next ids to added tokens that its vocabulary lacks.
// `name` is for errors. Free the result even if this fails.
bool bpe_from_json(Bpe **, cJSON *, const char *name, Error *);
void bpe_set_ends(Bpe *, int32_t start, int32_t end);
// A merges.txt that was cut short would quietly give other ids. The first merge that it lacks shows.
bool bpe_check_merges_whole(const Bpe *, const char *name, Error *);
void bpe_free(Bpe *);

// Returns the printable character that stands for a byte in a token's name.
uint32_t bpe_character_of(uint8_t byte);
// Returns NO_TOKEN if no token has that name.
int32_t bpe_id_of(const Bpe *, const char *name);
// Returns the slot of that pair's merge, or else a free slot.
Merge *bpe_merge_slot(const Bpe *, int32_t left, int32_t right);

// The text is valid UTF-8 with no NUL. The ids come with room for a token per byte and one more.
// They are moved if that is too little.
bool bpe_encode(Tokens *, const Bpe *, Bytes text, Error *);
