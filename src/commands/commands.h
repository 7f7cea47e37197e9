// The program's commands. Each takes parsed settings, and returns false with the exit status in the error.
#pragma once

#include "src/run.h"

bool command_train(Settings *, TrainingLoop, Error *);
bool command_compare(Settings *, TrainingLoop, Error *);
bool command_audit(Settings *, TrainingLoop, Error *);
bool command_bench(Settings *, TrainingLoop, Error *);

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
