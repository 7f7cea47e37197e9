// --branch starts new runs from another run's checkpoint. It only reads there, so that run may be live.
#pragma once

#include "src/setup/resume.h"

// Collective. Opens the checkpoint that --branch names, or the latest whole one in that folder, and makes
// --branch name that file. It then completes the settings from it. Close the file even if this fails.
bool branch_open(Safetensors *, Settings *, Error *);
// Completes the settings but for the recipe, and refuses a change that the run's state could not follow.
bool branch_adopt_settings(Settings *, const Safetensors *, Error *);
// Finds the recipe of the checkpoint's run, and gives the text that names it.
bool branch_recipe(const Recipe **, Text name, const Safetensors *, Error *);
