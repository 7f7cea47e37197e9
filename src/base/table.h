// Prints JSON as a person would want to read it.
#pragma once

#include "src/base/json.h"

// A list of like objects becomes columns under their keys; an object becomes a line per key, and then its
// lists.
void plain_table_print(const cJSON *);
