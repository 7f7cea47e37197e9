// Some defaults depend on what is trained. Whatever the user has set stays.
#pragma once

#include "src/settings/settings.h"

// Applies the defaults of --preset, or those for going on from a Hugging Face model.
bool presets_apply(Settings *, Error *);
