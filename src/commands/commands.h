// The program's commands. Each takes parsed settings, and returns false with the exit status in the error.
#pragma once

#include "src/run/run.h"

bool command_train(Settings *, TrainingLoop, Error *);
bool command_compare(Settings *, TrainingLoop, Error *);

// These use one device, and so refuse mpirun.
bool command_bench(Settings *, Error *);
bool command_audit(Settings *, Error *);
bool command_eval(Settings *, Error *);
bool command_sample(Settings *, Error *);
bool command_tokenize(Settings *, Error *);
bool command_export(Settings *, Error *);
bool command_quantize(Settings *, Error *);

// That of --recipe, or else fp32.
static inline bool inference_recipe(const Recipe **recipe, Settings *s, Error *error) {
    return recipe_find(recipe, settings_given(s, s->recipe) ? s->recipe : "fp32", error) &&
           settings_resolve(s, (*recipe)->features, error);
}

// These take the words after the command's name, which end with NULL.
bool command_recipes(char **arguments, Error *);
bool command_formats(char **arguments, Error *);

// Removes the flag from the words, and says whether it was there.
static inline bool take_flag(char **arguments, const char *flag) {
    char **kept = arguments;
    for (; *arguments; arguments++)
        if (strcmp(*arguments, flag) != 0) *kept++ = *arguments;
    *kept = NULL;
    return kept != arguments;
}
