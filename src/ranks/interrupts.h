// SIGINT, SIGTERM and SIGHUP, as a request to stop after the step in progress.
#pragma once

#include <stdbool.h>

void interrupts_catch(void);
// Collective: whether any rank has been asked.
bool interrupt_requested(void);
