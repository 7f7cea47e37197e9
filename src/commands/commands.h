// The program's commands. Each takes parsed settings, and returns false with the exit status in the error.
#pragma once

#include "src/run.h"

bool command_train(Settings *, TrainingLoop, Error *);
bool command_compare(Settings *, TrainingLoop, Error *);
bool command_bench(Settings *, TrainingLoop, Error *);
