// Sets the process up so that a failure of the system is an error with a cause, and never a signal.
#pragma once

// Call it first. `name` is argv[0].
void process_begin(const char *name);
// Returns the name under which the program was started, for commands that it prints.
const char *process_name(void);
