// SIGINT, SIGTERM, SIGHUP and SIGXCPU ask a run to stop after the step in progress.
#pragma once

#include "kernels/error.h"

void interrupts_catch(void);
// Collective. Returns whether any rank has been asked to stop.
bool interrupt_requested(void);
// Sets an error that ends in the command which goes on, and returns false. `command` is "" for `train`.
bool interrupt_ending(const char *when, const char *command, const char *folder, Error *);
