// Chooses and opens a process's back end.
#pragma once

#include "src/settings/settings.h"

// Collective: all ranks get the same kind of device, connected.
// It fills in the inputs' back end and host threads, and writes what it has chosen back into the settings.
// There may be a back end to close even if this fails.
bool device_open(Inputs *, Settings *, Error *);
