// Opens the data that the settings name. What has to be prepared first is refused with the command for that.
#pragma once

#include "src/settings/settings.h"

bool data_source_open(Dataset *, Vocabulary *, const Settings *, Error *);
// Refuses to take for text what only data/prepare.py can read, or to read it with a tokenizer that we lack.
bool check_text_is_readable(const Vocabulary *, const Settings *, Error *);
// `action` is what cannot be done with a tokenizer of the kind TOKENIZER_OTHER. This returns false.
bool refuse_other_tokenizer(const Vocabulary *, const Settings *, const char *action, const char *data,
                            Error *);
