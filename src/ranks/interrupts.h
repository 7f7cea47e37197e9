// SIGINT, SIGTERM and SIGHUP ask a run to stop after the step in progress.
#pragma once

#include <stdbool.h>

void interrupts_catch(void);
// Collective. Returns whether any rank has been asked to stop.
bool interrupt_requested(void);
