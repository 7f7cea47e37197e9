// What the JSON files of a Hugging Face tokenizer mean: their keys, and the tokens that they add.
#pragma once

#include "src/data/bpe.h"

#define TOKENIZER_FILE "tokenizer.json"
#define TOKENIZER_CONFIG_FILE "tokenizer_config.json"
#define SPECIAL_TOKENS_FILE "special_tokens_map.json"
#define ADDED_TOKENS_FILE "added_tokens.json"

// This is a tokenizer class of transformers.
typedef struct {
    const char *name;
    // Such a class takes only the vocabulary, the merges and the post_processor from tokenizer.json.
    bool has_own_rules;
    const char *normalizer, *pre_tokenizer; // its own, as JSON; NULL for GPT-2's
    const char *end_of_text_roles;          // These default to <|endoftext|>.
    bool names_are_raw; // A token with a role is never normalized, whatever the files say.
} TokenizerClass;

// A file that the folder lacks is NULL.
typedef struct {
    cJSON *whole, *config, *special_map, *added, *model_config;
    const TokenizerClass *class;
} TokenizerFiles;

// These three fail with the reason why our ids could differ from transformers'.
bool tokenizer_choose_class(TokenizerFiles *, Error *);
bool tokenizer_check_keys(const TokenizerFiles *, Error *);
// Adds "special" and "normalized" to a BPE's description.
bool tokenizer_list_added(cJSON *description, const TokenizerFiles *, Error *);

// Returns the text of the token that has a role such as "eos_token", or "".
const char *tokenizer_role(const TokenizerFiles *, const char *role);
// `known` keys may have any value, and `off` ones only null, false, 0 or an empty one.
// Both are lists with spaces between. `where` is for the error.
bool check_keys(const cJSON *object, const char *where, const char *known, const char *off, Error *);
