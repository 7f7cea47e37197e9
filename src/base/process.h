// Sets the process up so that a failure of the system is an error with a cause, and never a signal.
#pragma once

#include "kernels/error.h"

// Call it first. `name` is argv[0].
void process_begin(const char *name);
// Returns the name under which the program was started, for commands that it prints.
const char *process_name(void);
// Fails if anything that was printed to stdout has been lost.
bool process_flush_output(Error *);
