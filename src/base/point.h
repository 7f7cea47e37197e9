// Names a point of a sweep, such as {"lr": 0.01, "qk_norm": true}. The point may be NULL or empty.
#pragma once

#include "src/base/field.h"

enum { MAX_SWEPT_KEYS = 6 };

// Returns ", lr 0.01, qk_norm on".
Path point_words(const cJSON *point);
// Returns "_lr=0.01_qk_norm=on", for the name of a folder.
Path point_suffix(const cJSON *point);
// Returns a value as that name has it. A path or a long text becomes the start of its hash.
Flag point_value_name(const cJSON *value);
