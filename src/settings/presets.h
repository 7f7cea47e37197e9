// Defaults that depend on what is trained. Whatever the user has set stays.
#pragma once

#include "src/settings/settings.h"

// Those of --preset, and those for going on from a Hugging Face model.
bool presets_apply(Settings *, Error *);
